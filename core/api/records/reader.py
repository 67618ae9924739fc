"""`DatasetReader`: any record dataset, or view of one, as a Python sequence."""

import operator
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, SupportsIndex, TypeAlias, overload

from arrayfs.core.api import blocking
from arrayfs.core.api.arrays.sources import StoredSource
from arrayfs.core.api.closing import Closing
from arrayfs.core.base.errors import BadRequest, Changed, Damaged, TooLarge, UnknownFormat
from arrayfs.core.base.limits import MiB
from arrayfs.core.model.records.choices import Choice
from arrayfs.core.model.records.dataset import Mask, Record, Value
from arrayfs.core.model.records.reader import named
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.splits import Splits, choose_split
from arrayfs.core.namespace.resolver import item_of, resolve
from arrayfs.core.stores.sources import Access, link_roots, split_location

Datapoint: TypeAlias = dict[str, Any]
Keys: TypeAlias = Iterable[str] | Mapping[str, bool | range | slice]

_BATCH_RECORDS = 256
_BATCH_BYTES = 8 * MiB
_BATCHES_AHEAD = 2


class NotRecords(BadRequest):
    """The location exists, but is no record dataset."""


class DatasetReader(Closing):
    """A Granular, bagz, TFRecord or versioned dataset, by path or URL. `@` views may follow it.

    `reader[i]` is a dict, and `reader[i, keys]` fetches only those columns. `keys` may be a dict
    that gives a range of items for a sequence. With a slice or a list for `i`, each key holds a
    list. A reader may be shared by threads, pickled, and used after a fork.

    `decoders` are functions of bytes, by type name, which override the built-in ones. With
    `decode=False` every other value is its stored bytes.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        decoders: Mapping[str, Callable[[bytes], Any]] | None = None,
        *,
        decode: bool = True,
        anonymous: bool = False,
        endpoint: str | None = None,
        credentials: str | None = None,
        allow_links: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        self._source, self._names = split_location(os.fspath(location))
        self._access = Access(anonymous, endpoint, credentials, allow_links=link_roots(allow_links))
        self._decoders = dict(decoders or {})
        self._decode = decode
        self._opened: tuple[blocking.Runtime, Records] | None = None
        self._length: int | None = None
        for warning in self._open()[1].dataset.warnings:
            warnings.warn(warning, stacklevel=2)

    @property
    def spec(self) -> dict[str, str]:
        """The type of each column. That of a sequence ends in `[]`."""
        return {key: str(column) for key, column in self._open()[1].columns.items()}

    def __len__(self) -> int:
        return self._open()[1].length

    def __repr__(self) -> str:
        return f"<DatasetReader of {self._length} records: {'/'.join(self._names) or self._source}>"

    def available(self, index: SupportsIndex) -> dict[str, bool | range]:
        """The columns of a record: True for a plain one, and the range of items for a sequence."""
        runtime, records = self._open()
        mask = None if records.dataset.parses_values else dict.fromkeys(records.columns, range(0))
        record = runtime.run(partial(records.outline, _position(index, records.length), mask))
        found: dict[str, bool | range] = {value.key: True for value in record.values}
        found |= {key: range(length) for key, length in record.lengths.items()}
        return dict(sorted(found.items()))

    @overload
    def __getitem__(self, index: SupportsIndex | tuple[SupportsIndex, Keys]) -> Datapoint: ...
    @overload
    def __getitem__(
        self, index: slice | range | list[int] | tuple[slice | Sequence[int], Keys]
    ) -> dict[str, list[Any]]: ...
    def __getitem__(self, index: Any) -> Any:
        runtime, records = self._open()
        index, keys = index if isinstance(index, tuple) else (index, None)
        mask = None if keys is None else _mask(records, keys)
        if isinstance(index, slice):
            index = range(records.length)[index]
        if not isinstance(index, Iterable) or getattr(index, "ndim", 1) == 0:
            position = _position(index, records.length)
            return self._datapoint(runtime.run(partial(records.read, [position], mask))[0])
        points = self.__getitems__(index, mask)
        found = [key for point in points for key in point] or (
            records.columns if mask is None else mask
        )
        return {key: [point.get(key) for point in points] for key in dict.fromkeys(found)}

    def __getitems__(self, indices: Iterable[SupportsIndex], mask: Mask = None) -> list[Datapoint]:
        """Several records, fetched at once. PyTorch's `DataLoader` asks by this name."""
        runtime, records = self._open()
        positions = [_position(index, records.length) for index in indices]
        return list(map(self._datapoint, runtime.run(partial(_read, records, positions, mask))))

    def __iter__(self) -> Iterator[Datapoint]:
        """All records in order, fetched ahead."""
        runtime, records = self._open()
        ahead: deque[tuple[range, Future[list[Record]]]] = deque()
        remaining, count, bulk = range(records.length), 1, False
        try:
            while remaining or ahead:
                while remaining and len(ahead) < _BATCHES_AHEAD:
                    positions, remaining = remaining[:count], remaining[count:]
                    work = partial(records.read, positions, bulk=bulk)
                    ahead.append((positions, runtime.submit(work)))
                positions, future = ahead.popleft()
                try:
                    batch = future.result()
                except (Damaged, TooLarge):  # The records before the damaged one are still given.
                    yield from map(self.__getitem__, positions)
                    continue
                size = sum(len(value.loaded) + 256 for each in batch for value in each.values)
                count = max(
                    1, min(4 * count, _BATCH_RECORDS, _BATCH_BYTES * len(batch) // max(1, size))
                )
                bulk = positions.start >= _BATCH_RECORDS and records.suits_bulk(size / len(batch))
                yield from map(self._datapoint, batch)
        finally:
            for _, future in ahead:
                future.cancel()

    def close(self) -> None:
        """Lets go of the indexes. Using the reader again opens them anew."""
        self._opened = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    def _open(self) -> tuple[blocking.Runtime, Records]:
        runtime, opened = blocking.runtime(), self._opened
        if opened is None or opened[0] is not runtime:
            records = runtime.run(
                partial(find_records, runtime, self._source, self._names, self._access)
            )
            if self._length not in (None, records.length):
                raise Changed(
                    f"{records.name}: it had {self._length} records when the reader was made, "
                    f"and has {records.length} now"
                )
            self._opened = opened = runtime, records
            self._length = records.length
            self._names = _at_version(self._names, records.dataset.version)
        return opened

    def _datapoint(self, record: Record) -> Datapoint:
        point = record.as_dict(self._decoded)
        return dict(sorted(point.items())) if record.lengths else point

    def _decoded(self, record: Record, value: Value) -> Any:
        column = self._decoders and self._open()[1].columns.get(value.key)
        if column and (decoder := self._decoders.get(column.type)):
            try:
                return decoder(bytes(value.loaded))
            except Exception as error:
                error.add_note(f"while decoding {value.key!r} of record {record.number}")
                raise
        try:
            return value.type.decode(value.loaded) if self._decode else bytes(value.loaded)
        except Damaged as error:
            raise named(error, record, value) from error


def _at_version(names: list[str], version: str | None) -> list[str]:
    """Pins the path to `version`, so that a worker that reopens it cannot get a later one."""
    if version is None:
        return names
    name, *views = names or [""]
    skipped = 2 if views[:1] == ["versions"] else "".join(views[:1]).startswith("version=")
    return [name, f"version={version}", *views[skipped:]]


async def _read(records: Records, positions: Sequence[int], mask: Mask) -> list[Record]:
    try:
        return await records.read(positions, mask)
    except (Damaged, TooLarge):
        if len(positions) <= 1:
            raise
    # Halving finds the record to name, and gets round limits on what is located at once.
    first, second = positions[: len(positions) // 2], positions[len(positions) // 2 :]
    return await _read(records, first, mask) + await _read(records, second, mask)


def _position(index: SupportsIndex, length: int) -> int:
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"record {number} is out of range for {length} records")
    return number % length


def _mask(records: Records, keys: Keys) -> Mask:
    if not isinstance(keys, Mapping):
        keys = dict.fromkeys([keys] if isinstance(keys, str) else keys, True)
    mask: dict[str, range | None] = {}
    for key, items in keys.items():
        if not records.may_have(key):
            raise KeyError(f"there is no column {key!r}; the columns are {list(records.columns)}")
        if isinstance(items, range | slice):
            if key in records.columns and not records.columns[key].sequence:
                raise TypeError(f"the column {key!r} is no sequence, so it takes True or False")
            start, stop = items.start or 0, 1 << 62 if items.stop is None else items.stop
            if items.step not in (None, 1) or start < 0 or stop < 0:
                raise ValueError(f"the items of {key!r} take no step and nothing below 0: {items}")
            mask[key] = range(start, stop)
        elif items not in (True, False):
            raise TypeError(f"{key!r} takes True, False or a range of items, not {items!r}")
        elif items:
            mask[key] = None
    return mask


async def find_records(
    runtime: blocking.Runtime,
    source: str,
    names: Sequence[str],
    access: Access,
    split: str | None = None,
) -> Records:
    store, item = runtime.bucket(source, access).store, None
    await store.check()
    with suppress(UnknownFormat):
        node = await StoredSource(source, names[:1], access).node(runtime)
        item = item_of(await resolve(node, names[1:]) if names[1:] else node)
    if split is not None and isinstance(item, Splits | Records):
        try:
            return await choose_split(item, split)
        except BadRequest as error:
            raise BadRequest(f"{item.name}: {error}") from error
    if isinstance(item, Choice):
        raise item.refusal()
    if not isinstance(item, Records):
        place = "/".join([store.locate("".join(names[:1]).removesuffix("@")), *names[1:]])
        raise NotRecords(f"{place}: not a record dataset")
    return item
