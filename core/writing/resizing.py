"""Changing the shape of a stored array.

Whatever lies past the edge is wiped after a shrink, and again before a growth, since a shrink may
have been cut short or made by a library that leaves it. Each wipe is conditional on an object's
version, and follows a check of the metadata: what another writer puts there after growing the
array itself is never wiped.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Changed, NotFound, ReadOnly, naming
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.metadata import parse_json
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.formats.precomputed.writing import ShardedStorage
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.core.writing.documents import MARKERS, array_of
from arrayfs.core.writing.rewriting import (
    CONCURRENT_OBJECTS,
    edited,
    expectation,
    read_afresh,
    turn_at,
    unpacked,
    until_unopposed,
)
from arrayfs.core.writing.spec import whole_numbers
from arrayfs.core.writing.storage import Storage
from arrayfs.core.writing.stored import objects_under
from arrayfs.core.writing.targets import storage_of

Guard = Callable[[], Awaitable[None]]
"""Raises Changed if the metadata is no longer what the work was planned on."""


async def resize(array: Array, shape: Sequence[int]) -> None:
    """New elements have the fill value. `array` keeps its shape; open it again for the new."""
    while isinstance(array, View):
        if not array.is_transparent:
            raise BadRequest(f"{array.name}: a view cannot be resized, only the whole array")
        array = array.base
    storage = storage_of(array)
    shape = whole_numbers(shape, "shape", 0)
    if len(shape) != len(array.shape):
        raise BadRequest(f"{array.name}: {shape} is no shape of {len(array.shape)} axes")
    if isinstance(storage, ShardedStorage):
        raise ReadOnly(
            f"{array.name}: a sharded precomputed scale cannot be resized, since its size decides "
            "where each chunk lies; copy it"
        )
    if isinstance(array, Scale) and shape[3] != array.shape[3]:
        raise BadRequest(f"{array.name}: the number of channels cannot change")
    await until_unopposed(partial(_resize, storage.array, shape))


async def _resize(array: ChunkedArray, shape: tuple[int, ...]) -> None:
    folder = (array.volume if isinstance(array, Scale) else array.folder).fresh()
    marker = MARKERS[array.format]
    stored = await folder.read(marker, limit=limits.METADATA_BYTES)
    if stored is None:
        raise NotFound(f"{folder.locate(marker)}: it is not there")
    with naming(folder.locate(marker)):
        document, level = parse_json(stored.data), 0
        if isinstance(array, Scale):
            keys = [scale.get("key") for scale in document.get("scales", ())]
            if array.settings["key"] not in keys:
                raise NotFound(f"{array.name}: this scale is no longer listed")
            level = keys.index(array.settings["key"])
        old = storage_of(array_of(folder, array.format, {marker: document}, level))
        if old.array.shape == shape:
            return
        if isinstance(array, Scale):
            document["scales"][level]["size"] = list(shape[:3])
        else:
            document["dimensions" if array.format == "n5" else "shape"] = list(shape)
        new = storage_of(array_of(folder, array.format, {marker: document}, level))
    await old.prepare()
    await new.prepare()
    guard, superseded = partial(_check_metadata, folder, marker, stored.info), {}
    if old.padded:
        await _wipe(old, _axes_where(old, new), guard)
    else:
        superseded = await _rename_edges(old, new, guard)
    text = json.dumps(document, indent=2).encode() + b"\n"
    written = await folder.write(marker, text, replaces=stored.info)
    guard = partial(_check_metadata, folder, marker, written)
    with suppress(Changed):  # The next to resize it has taken over.
        if old.padded:
            await _wipe(new, _axes_where(new, old), guard)
        else:
            await _delete(new.folder, superseded, guard)


def _axes_where(smaller: Storage, larger: Storage) -> list[int]:
    pairs = zip(smaller.array.shape, larger.array.shape, strict=True)
    return [axis for axis, (low, high) in enumerate(pairs) if low < high]


async def _check_metadata(folder: Folder, marker: str, known: ObjectInfo) -> None:
    stored = await folder.fresh().read(marker, limit=limits.METADATA_BYTES)
    if stored is None or stored.info.generation != known.generation:
        raise Changed(f"{folder.locate(marker)}: another writer changed it")


async def _delete(folder: Folder, objects: dict[str, ObjectInfo], guard: Guard) -> None:
    async def delete(name: str) -> None:
        await folder.delete(name, expected=objects[name])

    if objects:
        await guard()
        await for_each(delete, list(objects), CONCURRENT_OBJECTS)


async def _wipe(storage: Storage, axes: Sequence[int], guard: Guard) -> None:
    """Leave only fill values past the array's edge on `axes`."""
    shape, box = storage.array.shape, storage.shard_shape

    def may_overhang(shard: Sequence[int]) -> bool:
        return any(n >= len(shard) or (shard[n] + 1) * box[n] > shape[n] for n in axes)

    def enters(prefix: str) -> bool:
        return may_overhang([int(number) for number in re.findall("[0-9]+", prefix)])

    outside, edges = {}, []
    for name, info in (await objects_under(storage.folder, enters) if axes else {}).items():
        if (shard := storage.shard_named(name)) is not None and may_overhang(shard):
            if all(storage.extent(storage.first_cell(shard))):
                edges.append(shard)
            else:
                outside[name] = info
    await _delete(storage.folder, outside, guard)
    await for_each(partial(_trim, storage, guard), edges, CONCURRENT_OBJECTS)


async def _trim(storage: Storage, guard: Guard, shard: Cell) -> None:
    first = storage.first_cell(shard)
    name = storage.name_of(first)

    def trimmed(chunks: dict[Any, Bytes]) -> Sequence[Bytes] | None:
        """None if there is nothing to wipe."""
        kept, changed = {}, False
        for slot, data in chunks.items():
            cell = tuple(map(sum, zip(first, slot, strict=True))) if slot else first
            if not all(extent := storage.extent(cell)):
                changed = True
                continue
            if extent != storage.chunk_shape:
                chunk, inside = edited(storage, cell, data, ()), regions.whole(extent)
                clean = np.full(chunk.shape, storage.fill)
                clean[regions.as_index(inside)] = chunk[regions.as_index(inside)]
                if clean.tobytes() != chunk.tobytes():
                    data, changed = storage.encode(clean), True
            kept[slot] = data
        return storage.pack(kept) if changed else None

    async def attempt() -> bool:
        """False if it must be made again."""
        if (stored := await read_afresh(storage.folder, name)) is None:
            return True
        trim = partial(trimmed, await unpacked(storage, name, stored))
        with naming(storage.folder.locate(name)):
            parts = await storage.array.engine.compute(trim, 4 * storage.chunk_bytes)
        if parts:
            await guard()
            try:
                await storage.folder.write(name, parts, replaces=stored.info)
            except Changed:
                return False
        return True

    async with turn_at(storage, name, storage.object_bytes):
        while not await attempt():
            pass


async def _rename_edges(old: Storage, new: Storage, guard: Guard) -> dict[str, ObjectInfo]:
    """Precomputed clips its edge chunks and names them so. Gives those that the change retires."""

    def holds(storage: Storage, cell: Cell, name: str) -> bool:
        return all(storage.extent(cell)) and storage.name_of(cell) == name

    async def move(cell: Cell) -> None:
        source, target = old.name_of(cell), new.name_of(cell)

        def recut(data: Bytes) -> Sequence[Bytes]:
            before, chunk = old.decode(data, cell), np.full(new.extent(cell), new.fill)
            shared = regions.as_index(regions.whole(list(map(min, before.shape, chunk.shape))))
            chunk[shared] = before[shared]
            return new.pack({(): new.encode(chunk)})

        async with turn_at(old, source, 2 * old.chunk_bytes):
            if chunks := await unpacked(old, source, await read_afresh(old.folder, source)):
                with naming(old.folder.locate(source)):
                    parts = await old.array.engine.compute(
                        partial(recut, chunks[()]), 2 * old.chunk_bytes
                    )
                await new.folder.write(target, parts, replaces=expectation(listed.get(target)))

    listed = await objects_under(old.folder, lambda _: False)
    cells = {name: cell for name in listed if (cell := old.shard_named(name)) is not None}
    before = {name for name, cell in cells.items() if holds(old, cell, name)}
    after = {name for name, cell in cells.items() if holds(new, cell, name)}
    moving = {cells[name] for name in before - after if all(new.extent(cells[name]))}
    left_over = {name: listed[name] for name in after - before if cells[name] not in moving}
    await guard()
    await _delete(old.folder, left_over, guard)
    await for_each(move, list(moving), CONCURRENT_OBJECTS)
    return {name: listed[name] for name in before - after}
