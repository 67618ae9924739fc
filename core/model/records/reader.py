"""A dataset in the order, and with the columns, that a view gives it."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.base.limits import human_size
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.io.file import File
from arrayfs.core.model.records.dataset import Column, Dataset, Mask, Record, Value
from arrayfs.core.model.records.order import Order
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

ValueFilter: TypeAlias = Callable[[Record], Sequence[Value]]
"""Picks the values of a located record that are to be loaded."""

_LEAST_DIGITS = 6
_DENSE = 0.75  # Fetching all around this share of the records costs a third more bytes.
_WORTH_BULK_BYTES = 32 * limits.MiB  # For a slice, whose ends also fetch records beside it.
_COPIES = 3  # A value that is shown exists as stored, as decoded and as its file.
_PRESUMED_RATIO = 4  # No index tells the size of a compressed value.


def all_values(record: Record) -> Sequence[Value]:
    return record.values


def no_values(record: Record) -> Sequence[Value]:
    return ()


def _working_bytes(value: Value) -> int:
    is_compressed = value.unpack and value.framing is None
    return _COPIES * len(value.span) * (_PRESUMED_RATIO if is_compressed else 1)


def padded(number: int, length: int) -> str:
    """The name of a record among `length`, such that names sort as numbers do."""
    return str(number).zfill(max(_LEAST_DIGITS, len(str(length - 1))))


@contextmanager
def naming_value(record: Record, value: Value) -> Iterator[None]:
    try:
        yield
    except (Damaged, TooLarge) as error:
        raise named(error, record, value) from error


def named(error: Damaged | TooLarge, record: Record, value: Value) -> Damaged | TooLarge:
    item = "" if value.item is None else f", item {value.item}"
    where = f"record {record.number}, {brief(value.key)}{item}"
    return type(error)(f"{where}: {value.source.name}: {error}")


class RecordReader:
    def __init__(
        self, dataset: Dataset, order: Order | None = None, keys: Sequence[str] | None = None
    ) -> None:
        """`keys` are the selected columns; None for all."""
        self.dataset = dataset
        self.engine = dataset.engine
        self.name = dataset.name
        self.format = dataset.format
        self.order = order or Order((range(dataset.length),))
        self.length = self.order.length
        self.keys = keys
        self.columns: Mapping[str, Column] = {
            key: column for key, column in dataset.columns.items() if keys is None or key in keys
        }

    def may_have(self, key: str) -> bool:
        if self.keys is not None:
            return key in self.keys
        return key in self.columns or key in self.dataset.unlisted or self.dataset.parses_values

    async def locate(
        self, positions: Sequence[int], mask: Mask = None, context: ReadContext = FOREGROUND
    ) -> list[Record]:
        numbers = await self.order.numbers(self.engine, positions)
        if len(numbers) == 1:
            with naming(f"record {numbers[0]}"):
                records = await self.dataset.locate(numbers, self._selected(mask), context)
        else:
            records = await self.dataset.locate(numbers, self._selected(mask), context)
        for record, number in zip(records, numbers, strict=True):
            record.number = number
        return records

    def values_to_load(self, record: Record, to_load: ValueFilter) -> Sequence[Value]:
        return record.values if self.dataset.parses_values else to_load(record)

    async def load(
        self,
        records: Sequence[Record],
        mask: Mask = None,
        to_load: ValueFilter = all_values,
        *,
        bulk: bool = False,
        context: ReadContext = FOREGROUND,
        most: int = limits.FILE_BYTES,
    ) -> None:
        """Load values of records located with `mask`. After a failure, locate them anew.

        Raises TooLarge if they unpack to more than `most` bytes.
        """
        wanted, packed = [], []
        for record in records:
            for value in self.values_to_load(record, to_load):
                if value.data is not None:
                    continue
                if len(value.span) > limits.VALUE_BYTES:
                    sizes = human_size(len(value.span)), human_size(limits.VALUE_BYTES)
                    problem = TooLarge("{} is over the limit of {} for a value".format(*sizes))
                    raise named(problem, record, value)
                wanted.append(value)
                if value.unpack:
                    packed.append((record, value))

        def unpack() -> None:
            total = 0
            for record, value in packed:
                with naming_value(record, value):
                    assert value.unpack
                    value.data = value.unpack(value.loaded)
                    if (total := total + len(value.data)) > most:
                        raise TooLarge("it unpacks to more than there is room for")
            for record in records if self.dataset.parses_values else ():
                self.dataset.parse_values(record, self._selected(mask))

        await self.fetch(wanted, bulk=bulk, context=context)
        if packed:
            await self.engine.compute(unpack, sum(len(value.span) for _, value in packed), context)

    async def fetch(
        self, values: Sequence[Value], *, bulk: bool = False, context: ReadContext = FOREGROUND
    ) -> None:
        """Sets each value's `data` to the stored bytes at its span, without unpacking them."""
        by_source: dict[File, list[Value]] = defaultdict(list)
        for value in values:
            by_source[value.source].append(value)

        spans = {source: [value.span for value in its] for source, its in by_source.items()}
        for source, found in (await BufferedSource.read_together(spans, context, bulk)).items():
            for value, data in zip(by_source[source], found, strict=True):
                value.data = data

    async def read(
        self,
        positions: Sequence[int],
        mask: Mask = None,
        to_load: ValueFilter = all_values,
        *,
        bulk: bool = False,
        context: ReadContext = FOREGROUND,
    ) -> list[Record]:
        records = await self.locate(positions, mask, context)
        await self.load(records, mask, to_load, bulk=bulk, context=context)
        return records

    @asynccontextmanager
    async def holding(
        self, position: int, mask: Mask, to_load: ValueFilter = all_values
    ) -> AsyncIterator[Record]:
        """One record, with room in the budget to load and to show it.

        Whoever holds a record that has loaded values must not wait for another.
        """
        (record,) = await self.locate([position], mask)
        if not (size := sum(map(_working_bytes, self.values_to_load(record, to_load)))):
            await self.load([record], mask, to_load)
            yield record
            return
        async with self.engine.reserve_scratch(min(size, self.engine.budget), 0, FOREGROUND):
            await self.load([record], mask, to_load)
            yield record

    async def outline(self, position: int, mask: Mask) -> Record:
        """The keys, types and lengths of a record, loading as little as the format allows."""
        async with self.holding(position, mask, no_values) as record:
            return record

    def suits_bulk(self, record_bytes: float) -> bool:
        """Whether a reader of the whole view should fetch large parts and keep them."""
        extent = self.order.shuffled_extent
        if extent is None or self.length < _DENSE * extent:
            return False
        size = record_bytes * extent
        is_worth_it = extent == self.dataset.length or size >= _WORTH_BULK_BYTES
        return is_worth_it and size <= self.engine.budget // 2

    def _selected(self, mask: Mask) -> Mask:
        if self.keys is None:
            return mask
        if mask is None:
            return dict.fromkeys(self.keys)
        return {key: items for key, items in mask.items() if key in self.keys}
