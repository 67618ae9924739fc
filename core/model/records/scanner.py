"""Reading a view from end to end, far ahead of whoever takes the results.

One task locates records and cuts them into batches; each batch is fetched by a task of its own.
The window grows with what was consumed, so `head` fetches little and an idle reader causes no work.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import trio

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import task_group
from arrayfs.core.io.streams import GROWTH
from arrayfs.core.model.records.dataset import Record
from arrayfs.core.model.records.reader import RecordReader, ValueFilter
from arrayfs.core.runtime.context import STREAMING
from arrayfs.core.runtime.engine import Engine

T = TypeVar("T")

_VALUE_OVERHEAD = 1 * KiB  # Its Python objects, and its header in a tar.
_FIRST_WINDOW = 256 * KiB
_WIDEST_WINDOW = 64 * MiB
_BATCH_BYTES = 2 * MiB
_FIRST_LOCATED = 4
_LOCATED_VALUES = 4096
_BULK_AFTER_BYTES = 2 * MiB

_buffered_bytes: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()
"""The bytes that all scanners of an engine hold. A paused one keeps its batches in memory."""


@dataclass
class Batch(Generic[T]):
    positions: range
    records: list[Record]
    stored: int = 0
    """The bytes to fetch."""
    weight: int = 0
    result: T | None = None
    error: Exception | None = None
    """If it is Damaged or TooLarge, the batch has been narrowed down to a single record."""
    ready: trio.Event = field(default_factory=trio.Event)
    taken: trio.Event = field(default_factory=trio.Event)

    def unwrap(self) -> T:
        if self.error:
            raise self.error
        assert self.result is not None
        return self.result


class Scanner(Generic[T]):
    """Gives the batches of a view in order. Use it from one task at a time, and close it."""

    def __init__(
        self,
        records: RecordReader,
        to_load: ValueFilter,
        finish: Callable[[list[Record]], T],
        start: int = 0,
    ) -> None:
        """`finish` makes a result of loaded records. It runs in a worker thread."""
        self._records = records
        self._engine = records.engine
        self._to_load = to_load
        self._finish = finish
        self._position = start
        self._queue: deque[Batch[T]] = deque()
        self._retry_singly: deque[int] = deque()
        self._changed = trio.Event()
        self._ahead = self._consumed = 0
        self._seen_bytes = self._seen_records = 0
        self._expansion = 1.0
        self._scope = trio.CancelScope()
        self._engine.start_background(partial(self._run, start))

    async def next(self) -> Batch[T] | None:
        """The next batch; None at the end. After any error but damage, close the scanner."""
        if self._retry_singly:
            return await self._single(self._retry_singly.popleft())
        if self._position >= self._records.length:
            return None
        while not self._queue:
            await self._changed.wait()
        await self._queue[0].ready.wait()
        batch = self._queue.popleft()
        self._position = batch.positions.stop
        self._ahead -= batch.weight
        self._consumed += batch.weight
        batch.taken.set()
        self._signal()
        if isinstance(batch.error, Damaged | TooLarge) and len(batch.positions) > 1:
            self._retry_singly.extend(batch.positions)
            return await self.next()
        return batch

    def close(self) -> None:
        self._scope.cancel()
        self._engine.end_stream(self)

    def _signal(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def _run(self, start: int) -> None:
        with self._scope:
            async with task_group() as nursery:
                count = _FIRST_LOCATED
                while start < self._records.length:
                    positions = range(start, self._records.length)[:count]
                    try:
                        located = await self._records.locate(positions, None, STREAMING)
                    except Exception as error:
                        is_damage = isinstance(error, Damaged | TooLarge)
                        if is_damage and len(positions) > 1:
                            count = max(1, len(positions) // 4)
                            continue
                        batches = iter([Batch[T](positions, [], 0, _VALUE_OVERHEAD, None, error)])
                    else:
                        batches = self._cut(start, located)
                        values = sum(max(1, len(record.values)) for record in located)
                        count = max(1, min(4 * count, _LOCATED_VALUES * len(located) // values))
                        del located
                    for batch in batches:
                        while self._queue and not self._has_room(batch.weight):
                            await self._changed.wait()
                        self._queue.append(batch)
                        self._ahead += batch.weight
                        nursery.start_soon(self._hold, batch)
                        self._signal()
                        await trio.lowlevel.checkpoint()
                    start = positions.stop

    def _window(self) -> int:
        share = self._engine.stream_share(self) // 4
        return min(max(_FIRST_WINDOW, GROWTH * self._consumed), share, _WIDEST_WINDOW)

    def _has_room(self, weight: int) -> bool:
        crowded = _buffered_bytes.get(self._engine, 0) > self._engine.budget // 4
        return self._ahead + weight <= self._window() and not crowded

    def _cut(self, start: int, located: Sequence[Record]) -> Iterator[Batch[T]]:
        remaining = deque(located)
        while remaining:
            batch = Batch[T](range(0), [])
            most, extent = min(_BATCH_BYTES, self._window() // 4), 0
            while remaining and batch.weight < most and extent < 4 * _BATCH_BYTES:
                batch.records.append(record := remaining.popleft())
                values = self._records.values_to_load(record, self._to_load)
                stored = sum(len(value.span) for value in values)
                batch.stored += stored
                overhead = _VALUE_OVERHEAD * max(1, len(record.values))
                batch.weight += int(stored * self._expansion) + overhead
                extent += sum(len(value.span) for value in record.values)
            batch.positions = range(start, start := start + len(batch.records))
            self._seen_bytes += batch.stored
            self._seen_records += len(batch.records)
            yield batch

    async def _hold(self, batch: Batch[T]) -> None:
        _buffered_bytes[self._engine] = _buffered_bytes.get(self._engine, 0) + batch.weight
        try:
            with self._engine.cache.charge(batch.weight):
                if not batch.error:
                    await self._fill(batch)
                batch.ready.set()
                await batch.taken.wait()
        finally:
            _buffered_bytes[self._engine] -= batch.weight

    async def _single(self, position: int) -> Batch[T]:
        batch = Batch[T](range(position, position + 1), [])
        try:
            batch.records = await self._records.locate(batch.positions, None, STREAMING)
        except Exception as error:
            batch.error = error
        else:
            await self._fill(batch)
        return batch

    async def _fill(self, batch: Batch[T]) -> None:
        view, records = self._records, batch.records
        batch.records = []
        record_bytes = self._seen_bytes / max(1, self._seen_records)
        bulk_threshold = min(_BULK_AFTER_BYTES, record_bytes * view.length / 64)
        bulk = self._consumed >= bulk_threshold and view.suits_bulk(record_bytes)
        # A batch that unpacks to far more than expected fails, and is retried record by record.
        room = {"most": 4 * batch.weight + MiB} if len(records) > 1 else {}
        try:
            await view.load(records, None, self._to_load, bulk=bulk, context=STREAMING, **room)
            size = sum(len(value.data or b"") for record in records for value in record.values)
            if batch.stored:
                self._expansion = max(1, size / batch.stored)
            batch.result = await self._engine.compute(
                partial(self._finish, records), size, STREAMING
            )
        except Exception as error:
            if isinstance(error, TooLarge):
                self._expansion *= 2
            batch.error = error
