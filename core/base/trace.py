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
_Step = tuple[str, float, float, int, dict[str, object]]


class Recorder:
    """Steps nest within a task or a thread, so each has a row to itself while it is in one."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._steps: list[_Step] = []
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

    def add(self, name: str, start: float, stop: float, details: dict[str, object]) -> None:
        """A step that a native thread has taken. `document` finds it a row."""
        with self._lock:
            if len(self._steps) < limits.TRACE_STEPS:
                self._steps.append((name, max(start, self._started), stop, 0, details))
            else:
                self._dropped += 1

    def _with_rows(self) -> Iterator[_Step]:
        steps = sorted(self._steps, key=lambda step: step[1])
        first = max((step[3] for step in steps), default=0) + 1
        busy: list[tuple[float, int]] = []
        for name, start, stop, row, details in steps:
            if not row:
                row = heapq.heappop(busy)[1] if busy and busy[0][0] < start else first + len(busy)
                heapq.heappush(busy, (stop, row))
            yield name, start, max(start, stop), row, details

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
            for name, start, stop, row, details in self._with_rows()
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
