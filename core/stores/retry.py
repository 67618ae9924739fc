"""The one retry policy: attempts in threads, jittered pauses, and a deadline on progress."""

import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import trio

from arrayfs.core.cache.gate import Gate
from arrayfs.core.errors import StoreFailed, TimedOut
from arrayfs.core.stores.backend import Attempt, Transient

if TYPE_CHECKING:
    from outcome import Outcome

T = TypeVar("T")

_REQUESTS = 128
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 2.0
_REISSUE_AFTER = 15.0


class Retrier:
    """Runs the requests of one store.

    The kernel queues lookups and reads where we cannot see them, so behind a dead store each
    would wait a whole timeout in turn. Once one request has, and nothing else got through, later
    ones get only a short time, until any succeeds or another timeout has passed.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.failure_timeout = timeout
        """For how long a store that answers, but with failures, is tried again."""
        self._slots = Gate(_REQUESTS)
        self._last_answer = -math.inf
        self._down_until = -math.inf

    async def run(self, subject: str, call: Callable[[Attempt], T]) -> T:
        """The result of the first attempt at `call` that does not fail transiently."""
        async with self._slots.hold():
            return await self._retry(subject, call)

    async def _retry(self, subject: str, call: Callable[[Attempt], T]) -> T:
        progressed = time.monotonic()
        patience = self.timeout
        if progressed < self._down_until:
            patience = min(self.timeout, max(0.25, self.timeout / 30))
        pause = _FIRST_PAUSE
        failure: Transient | None = None
        # One silent attempt is made again early: its connection may be dead, not the store.
        silence = min(patience, max(_REISSUE_AFTER, patience / 4))
        while (left := progressed + patience - time.monotonic()) > 0:
            attempt = Attempt(self.timeout)
            try:
                return await self._attempt(call, attempt, min(left, silence), silence)
            except trio.TooSlowError:
                silence = patience
                if left > patience / 2 or attempt.last_progress:
                    failure = None  # Otherwise the deadline merely fell during this attempt.
            except Transient as error:
                failure, patience = error, min(patience, self.failure_timeout)
            if attempt.last_progress:
                progressed, pause, patience = attempt.last_progress, _FIRST_PAUSE, self.timeout
            left = progressed + patience - time.monotonic()
            await trio.sleep(max(0, min(left, random.uniform(0, pause))))
            pause = min(pause * 2, _LONGEST_PAUSE)
        if patience == self.timeout and self._last_answer < progressed + patience / 2:
            self._down_until = time.monotonic() + self.timeout
        if failure:
            raise StoreFailed(f"{subject}: the store keeps failing: {failure}") from failure
        raise TimedOut(f"{subject}: timed out: no answer from the store for {self.timeout:g} s")

    async def _attempt(
        self, call: Callable[[Attempt], T], attempt: Attempt, first_wait: float, silence: float
    ) -> T:
        """Raise TooSlowError after `first_wait` without progress, or `silence` after some."""
        token = trio.lowlevel.current_trio_token()
        finished = trio.Event()
        outcomes: list[Outcome[T]] = []

        def deliver(outcome: "Outcome[T]") -> None:
            outcomes.append(outcome)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(finished.set)

        trio.lowlevel.start_thread_soon(lambda: call(attempt), deliver)
        try:
            wait = first_wait
            while wait > 0 and not outcomes:
                with trio.move_on_after(wait):
                    await finished.wait()
                wait = (attempt.last_progress or -math.inf) + silence - time.monotonic()
        finally:
            if not outcomes:
                attempt.abandon()
        if attempt.abandoned:
            raise trio.TooSlowError
        result = outcomes.pop()
        if not isinstance(getattr(result, "error", None), Transient):
            self._last_answer, self._down_until = time.monotonic(), -math.inf
        return result.unwrap()
