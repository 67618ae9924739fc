"""Admission to something scarce: bytes of memory, requests in flight, threads."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from arrayfs.core.base import trace
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

_SMALL, _BULKY, _STREAMING = range(3)


class Gate:
    """A weighted semaphore on which streaming work waits behind all other work.

    Streaming and bulky work may fill only part of it, so when they stall they never shut out a
    small read. A request for more than that part gets in alone, rather than never.
    """

    def __init__(self, capacity: int, bulk_capacity: int | None = None) -> None:
        self.capacity = capacity
        self._bulk_capacity = bulk_capacity or max(1, capacity * 3 // 4)
        self._small = max(1, (capacity - self._bulk_capacity) // 8)
        self._queues: list[deque[tuple[int, trio.Event]]] = [deque(), deque(), deque()]
        self._held = [0, 0, 0]

    @asynccontextmanager
    async def hold(self, amount: int = 1, context: ReadContext = FOREGROUND) -> AsyncIterator[None]:
        lane = _SMALL if amount <= self._small and not context.bulky else _BULKY
        if context.streaming:
            lane = _STREAMING
        amount = min(amount, self._bulk_capacity)
        if not any(self._queues[: lane + 1]) and self._fits(lane, amount):
            self._held[lane] += amount
        else:
            await self._wait(lane, amount)
        try:
            yield
        finally:
            self._held[lane] -= amount
            self._admit()

    async def _wait(self, lane: int, amount: int) -> None:
        admitted = trio.Event()
        self._queues[lane].append((amount, admitted))
        try:
            with trace.step("wait", on="its turn"):
                await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self._held[lane] -= amount
            else:
                self._queues[lane].remove((amount, admitted))
            self._admit()
            raise

    def _fits(self, lane: int, amount: int) -> bool:
        bulk = self._held[_BULKY] + self._held[_STREAMING]
        return self._held[_SMALL] + bulk + amount <= self.capacity and (
            lane == _SMALL or bulk + amount <= self._bulk_capacity
        )

    def _admit(self) -> None:
        for lane, queue in enumerate(self._queues):
            while queue:
                amount, admitted = queue[0]
                if not self._fits(lane, amount):
                    return
                queue.popleft()
                self._held[lane] += amount
                admitted.set()
