"""Prefetching for a reader who goes through `records/` in order, in the columns that they use."""

from collections.abc import Sequence
from contextlib import suppress

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import MiB
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import RecordReader
from arrayfs.core.runtime.context import STREAMING

SMALL_VALUE_BYTES = 4 * MiB
"""Values up to this size are read whole. A larger one is a file with its own read-ahead."""

_STEPS_BEFORE_FETCHING = 2
_LEAP = 8  # Threads that share a walk arrive a little out of order.
_LAG = 64
_GROWTH = 8
_MOST_RECORDS = 512
_MOST_BYTES = 32 * MiB
_MOST_VALUES = 8192


class Prefetcher:
    """Detects sequential reads, and fetches the next records into the cache."""

    def __init__(self, records: RecordReader) -> None:
        self._records = records
        self._front = self._fetched = -_LAG
        self._steps = 0
        self._mask: dict[str, range | None] = {}
        self._record_bytes = 1
        self._busy = False

    def notice(self, position: int, value: Value) -> None:
        """Notes that `value`, of the record at `position`, is about to be loaded."""
        if not self._front - _LAG < position <= self._front + _LEAP:
            self._front, self._fetched, self._steps, self._mask = position, position, 0, {}
        elif position > self._front:
            self._front, self._steps = position, self._steps + 1
        items = None
        if value.item is not None:
            known = self._mask.get(value.key) or range(value.item, value.item + 1)
            items = range(min(known.start, value.item), max(known.stop, value.item + 1))
        if self._mask.get(value.key, ()) != items:
            self._mask, self._fetched = self._mask | {value.key: items}, self._front
        if self._steps >= _STEPS_BEFORE_FETCHING and not self._busy and self._due():
            self._busy = True
            self._records.engine.start_background(self._fetch)

    def _room(self) -> int:
        return min(_MOST_BYTES, self._records.engine.budget // 16)

    def _due(self) -> range:
        """The positions to fetch now: none, until half the window has been used up."""
        values = sum(len(items) if items else 1 for items in self._mask.values())
        fitting = min(self._room() // self._record_bytes, _MOST_VALUES // values)
        window = max(1, min(_GROWTH * self._steps, _MOST_RECORDS, fitting))
        start = max(self._fetched, self._front) + 1
        if start > self._front + 1 + window // 2:
            return range(0)
        return range(start, min(self._front + 1 + window, self._records.length))

    async def _fetch(self) -> None:
        try:
            while self._steps >= _STEPS_BEFORE_FETCHING and (positions := self._due()):
                self._fetched = positions[-1]
                with suppress(Damaged, TooLarge):
                    await self._fetch_records(positions)
        finally:
            self._busy = False

    async def _fetch_records(self, positions: range) -> None:
        located, size, count = await self._records.locate(positions, self._mask, STREAMING), 0, 0
        for record in located:
            size += sum(len(value.span) for value in _small(record))
            if size > self._room():
                break
            count += 1
        self._record_bytes = max(1, size // min(count + 1, len(located)))
        self._fetched = min(self._fetched, positions[max(0, count - 1)])
        values = [value for each in located[:count] for value in _small(each)]
        await self._records.fetch(values, context=STREAMING)


def _small(record: Record) -> Sequence[Value]:
    return [value for value in record.values if len(value.span) <= SMALL_VALUE_BYTES]
