"""The one retry policy: attempts in threads, jittered pauses, and a deadline on progress."""

import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import trio

from arrayfs.core import trace
from arrayfs.core.cache.gate import Gate
from arrayfs.core.errors import StoreFailed, TimedOut
from arrayfs.core.stores.backend import Attempt, Transient

if TYPE_CHECKING:
    from outcome import Outcome

T = TypeVar("T")

_REQUESTS = 128
_WIDESPREAD = 8
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 2.0
_REISSUE_AFTER = 15.0


class Retrier:
    """Runs the requests of one store.

    Work queues for memory and for request slots, so behind a dead store each batch would wait a
    whole timeout in turn. Once one request has, and nothing else got through, those that follow at
    once get only a short time, until any succeeds or the queue has drained.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.failure_timeout = timeout
        """For how long a store that answers, but with failures, is tried again."""
        self.requests = self.retries = self.in_flight = 0
        self._slots = Gate(_REQUESTS)
        self._last_answer = -math.inf
        self._down_since = self._hurry_until = -math.inf

    async def run(self, subject: str, call: Callable[[Attempt], T]) -> T:
        """The result of the first attempt at `call` that does not fail transiently."""
        async with self._slots.hold():
            self.in_flight += 1
            try:
                with trace.step("fetch", object=subject):
                    return await self._retry(subject, call)
            finally:
                self.in_flight -= 1

    @property
    def _short_timeout(self) -> float:
        return min(self.timeout, max(0.25, self.timeout / 30))

    def _note_giving_up(self, hurried: bool, silent: bool) -> None:
        now = time.monotonic()
        # One object that keeps failing says nothing of the others.
        widespread = silent or self.in_flight >= _WIDESPREAD
        if not hurried and widespread and self._last_answer < now - self.timeout / 2:
            self._down_since = now
        if now < self._down_since + self.timeout:
            self._hurry_until = now + self._short_timeout

    async def _retry(self, subject: str, call: Callable[[Attempt], T]) -> T:
        progressed = time.monotonic()
        hurried = progressed < self._hurry_until
        patience = self._short_timeout if hurried else self.timeout
        pause = _FIRST_PAUSE
        failure: Transient | None = None
        # One silent attempt is made again early: its connection may be dead, not the store.
        silence = min(patience, max(_REISSUE_AFTER, patience / 4))
        while (left := progressed + patience - time.monotonic()) > 0:
            attempt = Attempt(self.timeout)
            self.requests += 1
            try:
                return await self._attempt(call, attempt, min(left, silence), silence)
            except trio.TooSlowError:
                silence = patience
                if left > patience / 2 or attempt.last_progress:
                    failure = None  # Otherwise the deadline merely fell during this attempt.
            except Transient as error:
                failure, patience = error, min(patience, self.failure_timeout)
            self.retries += 1
            if attempt.last_progress:
                progressed, pause, patience = attempt.last_progress, _FIRST_PAUSE, self.timeout
            left = progressed + patience - time.monotonic()
            await trio.sleep(max(0, min(left, random.uniform(0, pause))))
            pause = min(pause * 2, _LONGEST_PAUSE)
        self._note_giving_up(hurried, silent=not failure)
        if failure:
            raise StoreFailed(f"{subject}: the store keeps failing: {failure}") from failure
        waited = f"{patience:g} s"
        if patience < self.timeout:
            waited += f", after none to another request for {self.timeout:g} s"
        raise TimedOut(f"{subject}: timed out: no answer from the store for {waited}")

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
            self._last_answer = time.monotonic()
            self._down_since = self._hurry_until = -math.inf
        return result.unwrap()
