"""A bag: records end to end, and a table of where each ends, in its tail or in another file."""

import itertools
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

ENTRY = 8
_SMALL_RECORD_BYTES = 512


class Bag:
    def __init__(
        self, data: BufferedSource, index: BufferedSource, start: int, data_size: int
    ) -> None:
        """The table runs from `start` to the end of `index`; a torn last entry does not count."""
        self.length = (index.size - start) // ENTRY
        is_small = data_size <= _SMALL_RECORD_BYTES * self.length
        self.source = data.paged() if is_small else data
        self.data_size = data_size
        self.lists_starts = index is data and start > data_size
        """Whether it is of Granular's oldest layout, in which the table begins with a 0."""
        self._index = index.paged()
        self._start = start

    @classmethod
    def split(cls, data: BufferedSource, index: BufferedSource) -> "Bag":
        return cls(data, index, 0, data.size)

    @classmethod
    async def with_tail(cls, data: BufferedSource, *, may_list_starts: bool = True) -> "Bag":
        if not data.size:
            return cls(data, data, 0, 0)
        pages, end = data.paged(), data.size
        if data.size >= ENTRY:
            last = await pages.read_at(data.size - ENTRY, ENTRY)
            end = int.from_bytes(last, "little")
        if end > data.size - ENTRY or (data.size - end) % ENTRY:
            raise Damaged(
                f"{data.name}: no index is at its end or beside it, so it is truncated, or its "
                "writer was never closed"
            )
        if not may_list_starts:
            return cls(data, data, end, end)
        first = await pages.read_at(end, ENTRY)
        return cls(data, data, end if any(first) else end + ENTRY, end)

    async def bounds(self, runs: Sequence[range], context: ReadContext) -> list[Sequence[int]]:
        """For each non-empty run of records, returns where the first starts and where each ends."""
        for run in runs:
            if run.stop > self.length:
                raise Damaged(
                    f"{self.source.name}: record {run.stop - 1} is wanted, but it holds only "
                    f"{self.length}"
                )
        # With one more entry on each side: two swapped entries spoil the records beside them too.
        wanted = [range(max(0, run.start - 2), min(self.length, run.stop + 1)) for run in runs]
        results: list[Sequence[int]] = []
        for run, entries in zip(runs, await self._entries(wanted, context), strict=True):
            ends = [0] * (2 - run.start) + entries
            if ends != sorted(ends) or ends[-1] > self.data_size:
                self._check(run, ends)
            results.append(ends[1 : len(run) + 2])
        return results

    async def spans(self, numbers: Sequence[int], context: ReadContext = FOREGROUND) -> list[range]:
        run = range(numbers[0], numbers[0] + len(numbers)) if numbers else range(0)
        if run and list(numbers) == list(run):
            (ends,) = await self.bounds([run], context)
            return list(map(range, ends, ends[1:]))
        runs = [range(number, number + 1) for number in numbers]
        return [range(*ends) for ends in await self.bounds(runs, context)]

    def has_entries(self, numbers: Sequence[int]) -> bool:
        """Whether the index is in memory for those records."""
        starts = (self._start + ENTRY * number for number in numbers)
        return all(self._index.has_page(start) for start in starts)

    async def sizes(self, run: range) -> NDArray[np.int64]:
        """The size of each record of a long run."""
        first = self._start + ENTRY * max(0, run.start - 1)
        entries = range(first, self._start + ENTRY * run.stop)
        (data,) = await self._index.read_ranges([entries], FOREGROUND)
        ends = np.frombuffer(data, "<i8")
        sizes = np.diff(ends, prepend=0)
        if min(ends.min(), sizes.min()) < 0 or ends[-1] > self.data_size:
            raise Damaged(f"{self._index.name}: its offsets are out of order, or past the records")
        return sizes[-len(run) :]

    async def complete(self, most: int) -> int:
        """How many of the first `most` records have all their bytes there."""
        low, high, probe = 0, most, most
        while low < high:
            ((end,),) = await self._entries([range(probe - 1, probe)], FOREGROUND)
            low, high = (probe, high) if end <= self.data_size else (low, probe - 1)
            probe = (low + high + 1) // 2
        return low

    async def _entries(self, runs: Sequence[range], context: ReadContext) -> list[list[int]]:
        at = self._start
        found = await self._index.read_ranges(
            [range(at + ENTRY * run.start, at + ENTRY * run.stop) for run in runs], context
        )
        return [list(struct.unpack(f"<{len(data) // ENTRY}Q", data)) for data in found]

    def _check(self, run: range, ends: list[int]) -> None:
        """`ends` begins two entries before `run`. A plainly wrong neighbour does no harm."""
        for at, end in enumerate(ends[1 : len(run) + 2], run.start - 1):
            if end > self.data_size:
                raise Damaged(
                    f"{self._index.name}: record {at} ends at byte {end}, past the "
                    f"{self.data_size} bytes of records in {self.source.name}"
                )
        for at, (start, end) in enumerate(itertools.pairwise(ends), run.start - 1):
            if end < start <= self.data_size:
                raise Damaged(
                    f"{self._index.name}: its offsets are out of order: record {at} starts at "
                    f"byte {start} and ends at byte {end}"
                )
