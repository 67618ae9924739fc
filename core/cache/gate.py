"""Admission to something scarce: bytes of memory, requests in flight, threads."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from arrayfs.core.tasks import current_purpose


class Gate:
    """A weighted semaphore on which streaming work waits behind all other work.

    Streaming work may fill only part of it, so a stalled prefetch never shuts out a small read.
    A request for more than there is gets in alone, rather than never.
    """

    def __init__(self, capacity: int, streaming_capacity: int | None = None) -> None:
        self.capacity = capacity
        self._limits = (capacity, streaming_capacity or max(1, capacity * 3 // 4))
        self._queues: tuple[deque[tuple[int, trio.Event]], ...] = (deque(), deque())
        self._held = [0, 0]

    @asynccontextmanager
    async def hold(self, amount: int = 1) -> AsyncIterator[None]:
        lane = int(current_purpose().streaming)
        # Counting an outsize request as a full lane leaves the rest open to the other lane.
        amount = min(amount, self._limits[1])
        if not self._queues[0] and not self._queues[lane] and self._fits(lane, amount):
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
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self._held[lane] -= amount
            else:
                self._queues[lane].remove((amount, admitted))
            self._admit()
            raise

    def _fits(self, lane: int, amount: int) -> bool:
        return (
            sum(self._held) + amount <= self.capacity
            and self._held[lane] + amount <= self._limits[lane]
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
