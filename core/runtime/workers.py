"""Threads for work that needs the processor.

They take jobs straight from a queue. With `trio.to_thread`, a thread would idle between two jobs
until the event loop had woken the next task.
"""

import heapq
import itertools
import math
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import outcome
import trio

from arrayfs.core.runtime.budget import usable_cores

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        # At least two, so that one long job never holds up all the short ones.
        self.count = max(2, usable_cores())
        # A `PriorityQueue` whose locks are in C. The heap's operations hold the GIL.
        self._jobs: list[tuple[float, int, Callable[[], None] | None]] = []
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._order = itertools.count()
        self._started = 0

    async def run(self, work: Callable[[], T], rank: float) -> T:
        """The lowest `rank` goes first. Cancelling waits for a job that has started."""
        task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
        unclaimed = [work]

        def job() -> None:
            with suppress(IndexError, trio.RunFinishedError):
                result = outcome.capture(unclaimed.pop())
                token.run_sync_soon(partial(trio.lowlevel.reschedule, task, result))

        def abort(_: Any) -> trio.lowlevel.Abort:
            try:
                unclaimed.pop()
            except IndexError:
                return trio.lowlevel.Abort.FAILED
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.checkpoint_if_cancelled()
        self._add(rank, job)
        if self._started < self.count:
            self._started += 1
            threading.Thread(target=self._serve, name="arrayfs worker", daemon=True).start()
        value: T = await trio.lowlevel.wait_task_rescheduled(abort)
        return value

    def close(self) -> None:
        for _ in range(self._started):
            self._add(math.inf, None)

    def _add(self, rank: float, job: Callable[[], None] | None) -> None:
        heapq.heappush(self._jobs, (rank, next(self._order), job))
        self._calls.put(None)

    def _next(self) -> Callable[[], None] | None:
        self._calls.get()
        return heapq.heappop(self._jobs)[2]

    def _serve(self) -> None:
        while job := self._next():
            job()
            del job  # It holds buffers, which should not wait for the next job to be freed.
