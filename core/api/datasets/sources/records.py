"""Any record dataset that we read, or a view of one."""

from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.sources.source import ReadState, RowSource
from arrayfs.core.api.datasets.sources.tables import keyed
from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.datasets import blobs
from arrayfs.core.datasets.records import VersionDataset
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.values import MEDIA_KINDS, KeyedRow, Link, Media
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.io.object_file import ObjectFile
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import named
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.values import BYTES, decode_text

_Batch: TypeAlias = tuple[list[KeyedRow], int]
"""Rows, and the bytes that they hold."""

_BATCH_RECORDS = 1024
_BATCH_BYTES = 8 * MiB
_BATCHES_AHEAD = 3


def open_records(records: Records, state: ReadState) -> RowSource:
    state.options.allow_only("a record dataset", "key", "link", "split")
    for warning in records.dataset.warnings:
        state.warn(warning)
    read: Callable[[range], Awaitable[_Batch]] = _Reader(records, state).read
    if isinstance(records.dataset, VersionDataset):
        state.options.allow_only("a versioned dataset, whose own links are kept", "key", "split")
        read = partial(_read_version, records, records.dataset.source)
    return RowSource(keyed(_rows(records, read, state), state), records.length, state)


def _rows(
    records: Records, read: Callable[[range], Awaitable[_Batch]], state: ReadState
) -> Generator[KeyedRow]:
    runtime = blocking.runtime()
    ahead: deque[Future[_Batch]] = deque()
    remaining, count = range(records.length), 1
    state.start_file(records.name, "row")
    try:
        while remaining or ahead:
            while remaining and len(ahead) < _BATCHES_AHEAD:
                ahead.append(runtime.submit(partial(read, remaining[:count])))
                remaining = remaining[count:]
            rows, size = ahead[0].result()
            ahead.popleft()
            count = max(1, min(4 * count, _BATCH_RECORDS, _BATCH_BYTES * len(rows) // (size + 1)))
            for row in rows:
                state.position += 1
                yield row
    finally:
        for future in ahead:
            future.cancel()


async def _read_version(records: Records, version: Version, positions: range) -> _Batch:
    """Reads rows rather than records, which keeps their keys, nesting, masks, boxes and links."""
    rows = await version.rows(await records.order.numbers(records.engine, positions))
    if records.keys is not None:
        rows = [(key, _selected(row, records.keys)) for key, row in rows]
    stored = blobs.refs_in(row for _, row in rows)
    fetched = await blobs.fetch(version.folder, stored, None)
    size = sum(cell.size for cell in stored)
    return [(key, blobs.restore(row, fetched)) for key, row in rows], size


def _selected(cell: Any, columns: Sequence[str]) -> Any:
    """As a record, a row shows its nested files in columns such as `views/left`."""
    kept = {}
    for name, item in cell.items() if isinstance(cell, dict) else enumerate(cell):
        below = [each.removeprefix(f"{name}/") for each in columns if each.startswith(f"{name}/")]
        if str(name) in columns:
            kept[name] = item
        elif below and isinstance(item, dict | list):
            kept[name] = _selected(item, below)
    return kept if isinstance(cell, dict) else list(kept.values())


class _Reader:
    def __init__(self, records: Records, state: ReadState) -> None:
        self._records, self._state = records, state
        self._has_warned = False

    async def read(self, positions: range) -> _Batch:
        batch = await self._records.read(positions, to_load=self._to_load)
        size = sum(len(value.data or b"") for record in batch for value in record.values)
        return [(None, record.as_dict(_convert)) for record in batch], size

    def _to_load(self, record: Record) -> Sequence[Value]:
        return [value for value in record.values if not self._is_linked(value)]

    def _is_linked(self, value: Value) -> bool:
        is_file = value.type is BYTES or value.type.extension in MEDIA_KINDS
        if not (self._state.options.link and is_file):
            return False
        if (
            value.is_verbatim
            and isinstance(value.source, BufferedSource)
            and isinstance(value.source.file, ObjectFile)
        ):
            return True
        if not self._has_warned:
            self._has_warned = True
            self._state.warn(
                f"{self._records.name}: its values are compressed or framed, so they are stored "
                "rather than linked"
            )
        return False


def _convert(record: Record, value: Value) -> Any:
    extension = value.type.extension
    if value.data is None:
        link = Link(value.source.name, value.span.start, len(value.span))
        return Media(link, extension) if extension in MEDIA_KINDS else link
    if extension in MEDIA_KINDS:
        return Media(bytes(value.data), extension)
    try:
        decoded = decode_text(value.data) if extension == "txt" else value.type.decode(value.data)
    except Damaged as error:
        raise named(error, record, value) from error
    return decoded.item() if isinstance(decoded, np.generic) else decoded
