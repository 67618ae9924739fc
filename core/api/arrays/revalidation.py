"""Noticing that an open array has been deleted, replaced or shrunk."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import trio

from arrayfs.core.api.arrays.ordering import Footprint, stored_under
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, naming
from arrayfs.core.codecs.metadata import parse_json
from arrayfs.core.model.array import Array
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.backend import Fetched
from arrayfs.core.writing.writer import ArrayWriter, writer_of

_REMOTE_SECONDS = 1  # So that a run of small calls does not cost an extra request for each.


@dataclass
class _Known:
    writer: ArrayWriter
    shape: tuple[int, ...]
    generation: object = None
    """The generation of the metadata that was last checked, and from which `shape` comes."""


_known: WeakKeyDictionary[ChunkedArray, _Known | None] = WeakKeyDictionary()


async def note_opened(view: Array) -> None:
    """Call this right after opening, while the array's metadata is still cached."""
    array = stored_under(view)
    if array is None or array in _known or (writer := writer_of(array)) is None:
        return
    # An array with no marker beside its chunks may be known only from consolidated metadata.
    has_marker = (
        writer.metadata_folder(array) is not array.folder
        or await _read_marker(writer, array, FOREGROUND) is not None
    )
    _known[array] = _Known(writer, array.shape) if has_marker else None


async def check_current(footprint: Footprint | None, ttl: float, *, writes: bool) -> None:
    """Raise Changed if the chunks mean something else now, or a write would pass the edge."""
    if footprint is None or (known := _known.get(array := footprint.array)) is None:
        return
    writer, age = known.writer, max(ttl, _REMOTE_SECONDS if array.folder.is_remote else 0)
    stored = await _read_marker(writer, array, ReadContext(since=trio.current_time() - age))
    if stored is None:
        raise Changed(f"{array.name}: it has been deleted since it was opened")
    if stored.info.generation != known.generation:
        with naming(array.name):
            found = writer.reopen(array, writer.metadata_folder(array), parse_json(stored.data))
        if found is None:
            raise Changed(f"{array.name}: this scale is no longer listed")
        ours, theirs = (
            {"dtype": each.dtype, "chunk shape": each.chunk_shape, **writer.layout(each)}
            for each in (array, found)
        )
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            raise Changed(f"{array.name}: its {key} has changed since it was opened; open it again")
        known.shape, known.generation = found.shape, stored.info.generation
    if writes and any(
        axis.stop > size for axis, size in zip(footprint.box, known.shape, strict=True)
    ):
        raise Changed(f"{array.name}: it has shrunk to {known.shape}; open it again")


async def _read_marker(
    writer: ArrayWriter, array: ChunkedArray, context: ReadContext
) -> Fetched | None:
    folder = writer.metadata_folder(array)
    return await folder.read(writer.marker, limit=limits.METADATA_BYTES, context=context)
