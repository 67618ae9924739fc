"""The one retry policy: attempts in threads, jittered pauses, and a deadline on progress."""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import trio
from outcome import Outcome, capture

from arrayfs.core.base import trace
from arrayfs.core.base.errors import StoreFailed, TimedOut
from arrayfs.core.runtime.context import FOREGROUND, ReadContext, VersionPins
from arrayfs.core.runtime.gate import Gate
from arrayfs.core.stores.backend import Attempt, Transient
from arrayfs.core.stores.stalls import StallDetector

T = TypeVar("T")

_REQUESTS = 128
_OUTAGE_REQUESTS = 8
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 2.0
_REISSUE_AFTER = 15.0


class _Stalled(Exception):
    def __init__(self, silence: float) -> None:
        self.silence = silence


class Retrier:
    """Runs the requests of one store.

    Work queues for memory and for request slots, so with a dead store each batch would wait a whole
    timeout in turn. So once a request has timed out while no other was answered, the requests right
    behind it fail fast: they get a short timeout, until one succeeds or the queue has drained.
    """

    def __init__(self, timeout: float, locate: Callable[[str], str] = str) -> None:
        """`locate` gives the name of a key in messages and traces."""
        self.timeout = timeout
        self._locate = locate
        self.failure_timeout = timeout
        """How long to keep retrying a store that answers, but only with errors."""
        self.requests = self.retries = self.in_flight = 0
        self._slots = Gate(_REQUESTS)
        self._last_answer = -math.inf
        self._down_since = self._fail_fast_until = -math.inf

    async def run(
        self,
        key: str,
        call: Callable[[Attempt], T],
        stalls: StallDetector | None = None,
        context: ReadContext = FOREGROUND,
    ) -> T:
        """The result of the first attempt at `call` that does not fail transiently.

        With `stalls`, an attempt whose reply stalls is cut short and made again.
        """
        subject = self._locate(key)
        async with self._slots.hold(1, context):
            self.in_flight += 1
            try:
                with trace.step("fetch", object=subject):
                    return await self._retry(subject, call, stalls, context.pins)
            finally:
                self.in_flight -= 1

    @property
    def _short_timeout(self) -> float:
        return min(self.timeout, max(0.25, self.timeout / 30))

    def _note_giving_up(self, fail_fast: bool, silent: bool) -> None:
        now = time.monotonic()
        # One object that keeps failing says nothing of the others.
        is_outage = silent or self.in_flight >= _OUTAGE_REQUESTS
        if not fail_fast and is_outage and self._last_answer < now - self.timeout / 2:
            self._down_since = now
        if now < self._down_since + self.timeout:
            self._fail_fast_until = now + self._short_timeout

    async def _retry(
        self,
        subject: str,
        call: Callable[[Attempt], T],
        stalls: StallDetector | None,
        pins: VersionPins | None,
    ) -> T:
        progressed = time.monotonic()
        fail_fast = progressed < self._fail_fast_until
        time_limit = self._short_timeout if fail_fast else self.timeout
        pause = _FIRST_PAUSE
        failure: Transient | None = None
        cut: list[float] = []
        # The first silent attempt is retried early, since perhaps only its connection is dead.
        silence = min(time_limit, max(_REISSUE_AFTER, time_limit / 4))
        while (left := progressed + time_limit - time.monotonic()) > 0:
            attempt = Attempt(self.timeout)
            self.requests += 1
            try:
                return await self._attempt(call, attempt, min(left, silence), silence, stalls, cut)
            except _Stalled as stalled:
                cut.append(stalled.silence)
                pause = 0
                if pins:
                    pins.has_stalled = True
            except trio.TooSlowError:
                silence = time_limit
                if left > time_limit / 2 or attempt.last_progress:
                    failure = None  # Otherwise the deadline merely fell during this attempt.
            except Transient as error:
                failure = error.with_traceback(None)  # A traceback would keep buffers alive.
                time_limit = min(time_limit, self.failure_timeout)
            self.retries += 1
            if attempt.last_progress:
                progressed, pause, time_limit = attempt.last_progress, _FIRST_PAUSE, self.timeout
            left = progressed + time_limit - time.monotonic()
            await trio.sleep(max(0, min(left, random.uniform(0, pause))))
            pause = min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._note_giving_up(fail_fast, silent=not failure)
        if failure:
            raise StoreFailed(f"{subject}: the store keeps failing: {failure}") from failure
        waited = f"{time_limit:g} s"
        if time_limit < self.timeout:
            waited += f", after none to another request for {self.timeout:g} s"
        raise TimedOut(f"{subject}: timed out: no answer from the store for {waited}")

    async def _attempt(
        self,
        call: Callable[[Attempt], T],
        attempt: Attempt,
        first_wait: float,
        silence: float,
        stalls: StallDetector | None,
        cut: Sequence[float],
    ) -> T:
        """Raise TooSlowError after `first_wait` without progress, or `silence` after some.

        `cut` holds the silences for which earlier attempts were cut.
        """
        token = trio.lowlevel.current_trio_token()
        finished = trio.Event()
        outcomes: list[Outcome[T]] = []

        # An error holds every frame that it passed, and their callers. If one of those held the
        # error in turn, the reply's buffer would stay until the cycle collector came by.
        def work() -> None:
            outcomes.append(capture(call, attempt))
            if attempt.abandoned:
                outcomes.clear()

        def deliver(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(finished.set)

        trio.lowlevel.start_thread_soon(work, deliver)
        started = now = time.monotonic()
        deadline, stalled = started + first_wait, 0.0
        try:
            while now < deadline and not outcomes:
                wait = deadline - now
                if stalls:
                    wait = min(wait, stalls.next_check(now - (attempt.last_received or started)))
                with trio.move_on_after(wait):
                    await finished.wait()
                now = time.monotonic()
                if attempt.last_progress:
                    deadline = attempt.last_progress + silence
                # Restarting close to the deadline could fail a request that is only slow.
                early = now - (attempt.last_progress or started) < first_wait / 4
                if stalls and early and not (outcomes or stalled):
                    stalled = stalls.cut_if_stalled(attempt, len(cut))
        except trio.Cancelled:
            outcomes.clear()
            raise
        finally:
            if stalls:
                stalls.forget(attempt)
            if not outcomes:
                attempt.abandon()
        if attempt.abandoned:
            raise trio.TooSlowError
        if stalled and hasattr(outcomes[0], "error"):
            outcomes.clear()
            raise _Stalled(stalled)
        if not isinstance(getattr(outcomes[0], "error", None), Transient):
            if stalls:
                stalls.note_answer(attempt, cut[-1] if cut else 0)
            self._last_answer = time.monotonic()
            self._down_since = self._fail_fast_until = -math.inf
        return outcomes.pop().unwrap()
