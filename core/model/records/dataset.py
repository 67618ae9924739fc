"""The interface that a format of records implements.

Reading has two steps. `locate` consults only indexes and says where values lie; the engine then
decides what to fetch, when, and in which ranges. Views, streams and prefetch lie above both.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.model.records.values import ValueType
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine

Numbers: TypeAlias = Sequence[int]
Mask: TypeAlias = Mapping[str, range | None] | None
"""The wanted keys, each with the wanted items if it is a sequence. None stands for all."""
VALUE = "value"
"""The column of a format whose records are plain bytes."""


@dataclass(frozen=True, slots=True)
class Column:
    type: str
    """As the format names it, without the `[]` of a sequence."""
    sequence: bool = False
    numeric: bool = False
    """Whether the column may hold numbers, and so appear as an array in `columns/`."""

    def __str__(self) -> str:
        return self.type + "[]" * self.sequence


@dataclass(slots=True)
class Value:
    key: str
    item: int | None
    """Its place in its sequence; None in a plain column."""
    type: ValueType
    source: File
    span: range
    unpack: Callable[[Bytes], Bytes] | None = None
    """From the bytes at `span` to the value's own, where they are compressed or checksummed."""
    data: Bytes | None = None
    """The value's bytes after `unpack`, once they are loaded."""
    framing: int | None = None
    """How many bytes `unpack` takes off, if that is known without loading them."""

    @property
    def loaded(self) -> Bytes:
        assert self.data is not None
        return self.data

    @property
    def is_verbatim(self) -> bool:
        """Whether its file is just `span` of its source, so that it need not be loaded."""
        return not (self.unpack or self.type.is_converted)


@dataclass(slots=True)
class Record:
    """One record, owned by the caller of `locate`. Records may differ in keys and types."""

    values: list[Value] = field(default_factory=list)
    """The items of a sequence follow each other, in order."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The full length of each wanted sequence."""
    number: int = 0
    """Its number in the whole dataset, not in a view. `RecordReader` sets it."""

    def as_dict(self, convert: Callable[["Record", Value], Any]) -> dict[str, Any]:
        """The converted values by key, with a list for each sequence."""
        fields: dict[str, Any] = {key: [] for key in self.lengths}
        for value in self.values:
            if value.item is None:
                fields[value.key] = convert(self, value)
            else:
                fields[value.key].append(convert(self, value))
        return fields


class Sizes(NamedTuple):
    """The type of a column's values, and the size of each after `unpack`."""

    type: ValueType
    each: NDArray[np.int64]


class Dataset(ABC):
    parses_values = False
    """Whether the columns are parsed out of stored values, and so may go beyond `columns`."""
    unlisted: tuple[str, ...] = ()
    """Columns that a record has only when a mask names them."""
    splits: Sequence[str] = ()
    """The splits that the names of its files tell."""
    version: str | None = None
    """What `version=` takes to give these very records again, if the format has versions."""

    def __init__(
        self, engine: Engine, name: str, format: str, length: int, columns: Mapping[str, Column]
    ) -> None:
        self.engine = engine
        self.name = name
        self.format = format
        self.length = length
        self.columns = columns
        self.warnings: list[str] = []
        self.id = object()
        """Stands for this dataset in cache keys, without keeping it alive."""

    @abstractmethod
    async def locate(self, numbers: Numbers, mask: Mask, context: ReadContext) -> list[Record]:
        """Item ranges have a step of 1, and are clipped. Unknown keys in `mask` are passed over."""

    async def sizes(self, key: str, run: range) -> Sizes | None:
        """For a non-empty run of records, if each has one value and an index tells its size."""
        return None

    def parse_values(self, record: Record, mask: Mask) -> None:
        """If `parses_values` is set: replace the loaded values of `record` by the parsed ones."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The fields of `info.json` that are particular to this format."""
        return {}

    def parts(self) -> Sequence["Dataset"]:
        return [self]

    async def check(self) -> None:  # noqa: B027 - optional
        """Raise for damage that reading every record would not show."""


class Joined(Dataset):
    """Several shards as one dataset. Any of them may be short, or empty."""

    def __init__(self, name: str, shards: Sequence[Dataset]) -> None:
        # A shard whose writer was stopped before its first record may not tell its layout.
        first = next((shard for shard in shards if shard.length), shards[0])
        for shard in shards:
            if shard.length and shard.columns != first.columns:
                ours, theirs = ({k: str(c) for k, c in s.columns.items()} for s in (shard, first))
                raise Damaged(
                    f"{shard.name}: its columns {brief(ours, 200)} differ from those of "
                    f"{first.name}, {brief(theirs, 200)}"
                )
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.length for shard in shards)]
        super().__init__(first.engine, name, first.format, self._starts[-1], first.columns)
        self.warnings = [warning for shard in shards for warning in shard.warnings]

    def parts(self) -> Sequence[Dataset]:
        return self._shards

    async def sizes(self, key: str, run: range) -> Sizes | None:
        parts = [
            (shard, part)
            for shard, start in zip(self._shards, self._starts, strict=False)
            if (part := range(max(0, run.start - start), min(shard.length, run.stop - start)))
        ]
        found = await gather(lambda each: each[0].sizes(key, each[1]), parts)
        known = [sizes for sizes in found if sizes]
        if len(known) < len(found):
            return None
        return Sizes(known[0].type, np.concatenate([sizes.each for sizes in known]))

    async def locate(self, numbers: Numbers, mask: Mask, context: ReadContext) -> list[Record]:
        owners = [bisect.bisect_right(self._starts, number) - 1 for number in numbers]
        wanted = defaultdict(list)
        for owner, number in zip(owners, numbers, strict=True):
            wanted[owner].append(number - self._starts[owner])
        found = await gather(lambda n: self._shards[n].locate(wanted[n], mask, context), [*wanted])
        records = dict(zip(wanted, map(iter, found), strict=True))
        return [next(records[owner]) for owner in owners]
