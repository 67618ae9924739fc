"""Recording the steps of reads, in the Chrome trace format that Perfetto opens.

Steps are marked where a read waits, fetches or computes. While nothing is recorded, marking one
reads no clock and keeps nothing.
"""

import heapq
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest

_NOTHING = nullcontext()


class Recorder:
    """Steps nest within a task or a thread, so each has a row to itself while it is in one."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._steps: list[tuple[str, float, float, int, dict[str, object]]] = []
        self._dropped = 0
        self._lock = threading.Lock()
        self._rows: dict[object, int] = {}
        self._free_rows: list[int] = []

    @contextmanager
    def step(self, name: str, details: dict[str, object]) -> Iterator[None]:
        try:
            actor: object = trio.lowlevel.current_task()
        except RuntimeError:
            actor = threading.get_ident()
        with self._lock:
            if outermost := actor not in self._rows:
                free = self._free_rows
                self._rows[actor] = heapq.heappop(free) if free else len(self._rows) + 1
            row = self._rows[actor]
        start = time.perf_counter()
        try:
            yield
        finally:
            with self._lock:
                if len(self._steps) < limits.TRACE_STEPS:
                    self._steps.append((name, start, time.perf_counter(), row, details))
                else:
                    self._dropped += 1
                if outermost:
                    heapq.heappush(self._free_rows, self._rows.pop(actor))

    def document(self) -> dict[str, Any]:
        pid = os.getpid()
        events = [
            {
                "name": name,
                "cat": "arrayfs",
                "ph": "X",
                "ts": round((start - self._started) * 1e6, 3),
                "dur": round((stop - start) * 1e6, 3),
                "pid": pid,
                "tid": row,
                "args": details,
            }
            for name, start, stop, row, details in self._steps[:]
        ]
        return {"traceEvents": events, "otherData": {"dropped_steps": self._dropped}}


recorder: Recorder | None = None


def step(name: str, **details: object) -> AbstractContextManager[None]:
    return recorder.step(name, details) if recorder else _NOTHING


@contextmanager
def recording() -> Iterator[Recorder]:
    global recorder
    if recorder:
        raise BadRequest("another trace is being recorded")
    recorder = Recorder()
    try:
        yield recorder
    finally:
        recorder = None
