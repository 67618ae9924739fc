"""Telling a reply that has stalled from a store, or a process, that is merely slow.

A reply has stalled if it is silent for much longer than recent ones were, while the store answers
other requests. Its request is then reissued. If the store answers no others, only one request at a
time is reissued, as a probe. Thresholds are higher until a reissue has proven to help.
"""

import math
import time
from collections import deque

from arrayfs.core.stores.backend import Attempt

_SAMPLES = 128
_FEWEST_SAMPLES = 4
_USUAL_QUANTILE = 0.95
_MIN_SILENCE = 0.1
_MIN_SILENCE_UNPROVEN = 0.2
_MIN_SILENCE_ALONE = 1.5  # Longer than a busy machine leaves a process waiting.
_PROOF_SECONDS = 300
_FEW_SILENT = 3  # If more fall silent together, the cause is not a single connection.
_ANSWERS_FOR_EACH_SILENT = 8
_REISSUES = 3
_EXTRA_SHARE = 0.05  # Each answer adds this much to the budget for reissues, up to `_BURST`.
_BURST = 16


class StallDetector:
    """Finds stalls among requests of one kind, which must be safe to send twice."""

    def __init__(self) -> None:
        self._waits: deque[float] = deque(maxlen=_SAMPLES)
        self._answer_times: deque[float] = deque(maxlen=_SAMPLES)
        self._suspects: set[Attempt] = set()
        self._usual = 0.0
        self._reissue_budget = float(_BURST)
        self._newest_answered = -math.inf  # The send time of the newest answered request.
        self._proven_until = self._last_probe = -math.inf

    def note_answer(self, attempt: Attempt, after_stall: float) -> None:
        """`after_stall` is the silence for which the attempt before this one was cut, or 0."""
        if not attempt.sent:
            return
        self._waits.append(attempt.longest_wait)
        self._answer_times.append(attempt.last_received)
        self._reissue_budget = min(self._reissue_budget + _EXTRA_SHARE, _BURST)
        self._newest_answered = max(self._newest_answered, attempt.sent)
        if attempt.longest_wait < after_stall * 2 / 3:
            self._proven_until = time.monotonic() + _PROOF_SECONDS

    def next_check(self, waited: float) -> float:
        """In how many seconds to judge an attempt that has been silent for `waited`."""
        # If requests are slow because the CPU is busy, frequent checks would slow them further.
        first = max(_MIN_SILENCE, 0.75 * self._usual)
        return max(first - waited, first / 5, waited / 8)

    def cut_if_stalled(self, attempt: Attempt, reissues: int) -> float:
        """Cut a stalled `attempt` and return its silence, or else 0. Call `forget` when it ends."""
        now = time.monotonic()
        silence = now - attempt.last_received
        if not attempt.sent or silence < _MIN_SILENCE:
            return 0
        self._suspects.add(attempt)
        if len(self._waits) < _FEWEST_SAMPLES or self._reissue_budget < 1 or reissues >= _REISSUES:
            return 0
        usual = self._usual = sorted(self._waits)[int(len(self._waits) * _USUAL_QUANTILE) - 1]
        proven = now < self._proven_until
        limit = max(_MIN_SILENCE, 1.5 * usual) if proven else max(_MIN_SILENCE_UNPROVEN, 2 * usual)
        limit *= 2**reissues
        if silence < limit:
            return 0
        overtaken = proven and self._newest_answered > attempt.last_received
        if not overtaken:
            overtaken = self._is_left_behind(attempt, now - limit / 2)
        if not overtaken:
            if not proven and silence < max(_MIN_SILENCE_ALONE, 2 * limit):
                return 0
            if self._newest_answered < self._last_probe and not self._is_probe_lost(now, limit):
                return 0
        if not attempt.cut_if_silent():
            return 0
        self._reissue_budget -= 1
        if not overtaken:
            self._last_probe = now
        return silence

    def forget(self, attempt: Attempt) -> None:
        self._suspects.discard(attempt)

    def _is_left_behind(self, attempt: Attempt, silent_since: float) -> bool:
        """Whether the store has served others meanwhile, and few have been silent as long."""
        silent = sum(other.last_received < silent_since for other in self._suspects)
        if silent <= _FEW_SILENT and self._newest_answered > attempt.last_received + self._usual:
            return True
        # A reader that awaits a whole batch sends no later request, so count the batch's answers.
        answered = sum(moment > attempt.sent for moment in self._answer_times)
        return answered >= silent * _ANSWERS_FOR_EACH_SILENT

    def _is_probe_lost(self, now: float, limit: float) -> bool:
        """Whether the last probe has been out for so long that it has probably stalled too."""
        return now - self._last_probe > max(_MIN_SILENCE_ALONE, 4 * limit)
