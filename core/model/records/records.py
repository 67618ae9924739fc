"""A record dataset as a folder, in which `records/` has a folder of files for each record."""

import dataclasses
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import trio

from arrayfs.core.base import limits, names
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.model.content import Content, Item, Member
from arrayfs.core.model.records.columns import ColumnsFolder
from arrayfs.core.model.records.dataset import Mask, Record, Value
from arrayfs.core.model.records.prefetch import SMALL_VALUE_BYTES, Prefetcher
from arrayfs.core.model.records.reader import RecordReader, naming_value, no_values, padded
from arrayfs.core.model.records.values import BYTES
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND

log = logging.getLogger(__name__)

_NUMBER = re.compile("[0-9]+")
_NO_ITEMS = range(0)
_LISTED_ITEMS = 256
_PREVIEW_RECORDS = 10_000


class Records(RecordReader, Content):
    kind = "records"

    async def describe(self) -> dict[str, Any]:
        return {
            "length": self.length,
            "columns": {key: str(column) for key, column in self.columns.items()},
            "shards": len(self.dataset.parts()),
            "warnings": self.dataset.warnings,
        } | self.dataset.describe()

    async def member(self, name: str) -> Content | None:
        if name == "records":
            return RecordsFolder(self)
        return ColumnsFolder(self) if name == "columns" else None

    async def members(self) -> AsyncGenerator[Member]:
        yield Member("columns")
        yield Member("records")


def _components(key: str) -> list[str]:
    """A `/` in a key nests, unless that would need a name that no folder can have."""
    parts = key.split("/")
    return parts if all(part not in ("", ".", "..") for part in parts) else [key]


def path_of(value: Value) -> str:
    """The path of a value's file, relative to the folder of its record."""
    parts = _components(value.key) + ([] if value.item is None else [str(value.item)])
    parts[-1] += "." + value.type.extension
    return "/".join(names.escape(part, ()) for part in parts)


class RecordsFolder(Content):
    kind = None

    def __init__(self, records: RecordReader) -> None:
        self.name = records.name
        self.format = records.format
        self.records = records
        self.prefetcher = Prefetcher(records)

    async def member(self, name: str) -> Content | None:
        if _NUMBER.fullmatch(name) and int(name) < self.records.length:
            return _RecordFolder(self, int(name))
        return None

    async def members(self) -> AsyncGenerator[Member]:
        length = self.records.length
        # `ls` prints nothing until a listing ends, which would take hours, and all its memory.
        is_cut = length > limits.LISTED_RECORDS
        for position in range(_PREVIEW_RECORDS if is_cut else length):
            if not position % 1024:
                await trio.lowlevel.checkpoint()
            yield Member(padded(position, length))
        if is_cut:
            raise TooLarge(
                f"{self.name}: {length:,} records are over the limit of "
                f"{limits.LISTED_RECORDS:,} for a listing, so only the first "
                f"{_PREVIEW_RECORDS:,} were listed; open any by its number, or list a slice"
            )


class _RecordPart(Content):
    kind = None

    def __init__(self, parent: RecordsFolder, position: int) -> None:
        self.name = f"{parent.name}: record {position}"
        self.format = parent.format
        self._parent = parent
        self._records = parent.records
        self._position = position

    @asynccontextmanager
    async def _outline(self, mask: Mask) -> AsyncIterator[Record]:
        if self._records.dataset.parses_values:  # Even an outline loads the record.
            located = await self._records.locate([self._position], mask)
            for value in located[0].values:
                self._parent.prefetcher.notice(self._position, value)
        async with self._records.holding(self._position, mask, no_values) as record:
            yield record

    async def _file(self, record: Record, value: Value, extension: str) -> File | None:
        if extension == BYTES.extension:
            value = dataclasses.replace(value, type=BYTES)
        elif extension != value.type.extension:
            return None
        if value.is_verbatim and value.data is None and len(value.span) > SMALL_VALUE_BYTES:
            return value.source.section(value.span.start, value.span.stop)
        return await _ValueFile.of(self._parent, self._position, record, value)

    async def _listed(self, record: Record, stems: Sequence[tuple[str, Value]]) -> list[Member]:
        async def line(named: tuple[str, Value]) -> Member:
            stem, value = named
            extension = value.type.extension
            try:
                file = await self._file(record, value, extension)
            except (Damaged, TooLarge) as error:
                # Writers may give a type their own meaning. Opening the file reports the error.
                file = await self._file(record, value, extension := BYTES.extension)
                log.warning("%s; it is listed as stored", error)
            return Member(f"{stem}.{extension}", file)

        return await gather(line, stems)


class _RecordFolder(_RecordPart):
    def __init__(self, parent: RecordsFolder, position: int, path: Sequence[str] = ()) -> None:
        super().__init__(parent, position)
        self._path = list(path)

    async def member(self, name: str) -> "Item | None":
        whole = "/".join([*self._path, name])
        key, dot, extension = whole.rpartition(".")
        if dot and self._records.may_have(key):
            async with self._outline({key: _NO_ITEMS}) as record:
                for value in record.values[:1]:
                    if file := await self._file(record, value, extension):
                        return file
        if self._records.may_have(whole):
            async with self._outline({whole: _NO_ITEMS}) as record:
                if (length := record.lengths.get(whole)) is not None:
                    return _SequenceFolder(self._parent, self._position, whole, length)
        path = [*self._path, name]
        keys = list(self._records.columns)
        if self._records.dataset.parses_values:
            async with self._outline(None) as record:
                keys = [*record.lengths, *(value.key for value in record.values)]
        if any(_components(key)[:-1][: len(path)] == path for key in keys):
            return _RecordFolder(self._parent, self._position, path)
        return None

    async def members(self) -> AsyncGenerator[Member]:
        for line in await self._lines():
            yield line

    async def _lines(self) -> list[Member]:
        mask = dict.fromkeys(self._records.columns, _NO_ITEMS)
        async with self._outline(None if self._records.dataset.parses_values else mask) as record:
            stems, folders = self._children(record)
            lines = folders | {line.name: line for line in await self._listed(record, stems)}
        return [lines[name] for name in sorted(lines)]

    def _children(self, record: Record) -> tuple[list[tuple[str, Value]], dict[str, Member]]:
        """The values that are files here, each with the stem of its name, and the folders."""
        plain = {value.key: value for value in record.values if value.item is None}
        stems, folders = [], {}
        for key in [*plain, *record.lengths]:
            parts, depth = _components(key), len(self._path)
            if len(parts) > depth and parts[:depth] == self._path:
                if key in plain and len(parts) == depth + 1:
                    stems.append((parts[depth], plain[key]))
                else:
                    folders[parts[depth]] = Member(parts[depth])
        return stems, folders


class _SequenceFolder(_RecordPart):
    def __init__(self, parent: RecordsFolder, position: int, key: str, length: int) -> None:
        super().__init__(parent, position)
        self._key = key
        self._length = length

    async def member(self, name: str) -> File | None:
        stem, _, extension = name.partition(".")
        if not _NUMBER.fullmatch(stem) or int(stem) >= self._length:
            return None
        async with self._outline({self._key: range(int(stem), int(stem) + 1)}) as record:
            return await self._file(record, record.values[0], extension)

    async def members(self) -> AsyncGenerator[Member]:
        for start in range(0, self._length, _LISTED_ITEMS):
            for line in await self._lines(range(start, start + _LISTED_ITEMS)):
                yield line

    async def _lines(self, items: range) -> list[Member]:
        async with self._outline({self._key: items}) as record:
            return await self._listed(record, [(str(v.item), v) for v in record.values])


class _ValueFile(File):
    """A value as a file. Its bytes live in the cache, and are made again if they are evicted."""

    def __init__(self, parent: RecordsFolder, position: int, value: Value) -> None:
        self.name = value.source.name
        self.size = len(value.span)
        self._parent = parent
        self._position = position
        self._value = dataclasses.replace(value, data=None)
        self._is_made = not value.is_verbatim or value.data is not None

    @classmethod
    async def of(cls, parent: RecordsFolder, position: int, record: Record, value: Value) -> File:
        file = cls(parent, position, value)
        if value.data is not None:
            data = await file._show(record, value)
            parent.records.engine.cache.put(("value", *file.id), data, len(data))
            file.size = len(data)
        elif file._is_made:
            file.size = len(await file._data())
        return file

    async def open(self) -> File:
        await self._data()  # The kernel caps the reads in flight, but not the opens.
        return self

    async def read(self, offset: int, size: int) -> Bytes:
        if not self._is_made:
            span = self._value.span
            (data,) = await self._value.source.read_ranges([span], FOREGROUND)
            return data[offset : offset + size]
        return memoryview(await self._data())[offset : offset + size]

    async def _data(self) -> Bytes:
        if not self._parent.records.dataset.parses_values:
            self._parent.prefetcher.notice(self._position, self._value)
        if self._is_made:
            return await self._parent.records.engine.cached(("value", *self.id), self._make, len)
        return await self.read(0, self.size)

    async def _make(self) -> Bytes:
        key, item = self._value.key, self._value.item
        mask = {key: None if item is None else range(item, item + 1)}
        async with self._parent.records.holding(self._position, mask) as record:
            return await self._show(record, record.values[0])

    async def _show(self, record: Record, value: Value) -> bytes:
        def show() -> bytes:  # A copy, since a view would keep all that lies around it alive.
            return bytes(self._value.type.show(value.loaded))

        with naming_value(record, value):
            return await self._parent.records.engine.compute(show, 2 * len(value.loaded))
