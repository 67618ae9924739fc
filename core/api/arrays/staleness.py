"""Noticing that an open array has been deleted, replaced or shrunk."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import trio

from arrayfs.core.api.arrays.claims import Claim, stored_under
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, naming
from arrayfs.core.codecs.chunks import ChunkCodec, DenseCodec, FilterCodec
from arrayfs.core.codecs.metadata import expect, parse_json
from arrayfs.core.formats.n5.blocks import N5Array
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.sharding import ShardCodec
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.backend import Fetched
from arrayfs.core.writing.documents import MARKERS, array_of

_REMOTE_SECONDS = 1  # A run of small calls must not pay a round trip more for each.
_SCALE_KEYS = ("size", "voxel_offset", "encoding", "sharding", "compressed_segmentation_block_size")


@dataclass
class _Known:
    shape: tuple[int, ...]
    generation: object = None
    """Of the metadata that last agreed, and gave `shape`."""


_known: WeakKeyDictionary[ChunkedArray, _Known | None] = WeakKeyDictionary()


async def note_opened(view: Array) -> None:
    """Call it at once, while the metadata that it was opened by is cached."""
    array = stored_under(view)
    if not isinstance(array, ZarrArray | N5Array | Scale) or array in _known:
        return
    # Only consolidated metadata may tell of it.
    is_described = isinstance(array, Scale) or await _metadata(array) is not None
    _known[array] = _Known(array.shape) if is_described else None


async def check_current(claim: Claim | None, ttl: float, *, writes: bool) -> None:
    """Raise Changed if the chunks mean something else now, or a write would pass the edge."""
    if claim is None or (known := _known.get(array := claim.array)) is None:
        return
    age = max(ttl, _REMOTE_SECONDS if array.folder.is_remote else 0)
    stored = await _metadata(array, ReadContext(since=trio.current_time() - age))
    if stored is None:
        raise Changed(f"{array.name}: it has been deleted since it was opened")
    if stored.info.generation != known.generation:
        with naming(array.name):
            found = _described(array, parse_json(stored.data))
        ours, theirs = _layout(array), _layout(found)
        if key := next((key for key in ours if ours[key] != theirs[key]), None):
            raise Changed(f"{array.name}: its {key} has changed since it was opened; open it again")
        known.shape, known.generation = found.shape, stored.info.generation
    if writes and any(axis.stop > size for axis, size in zip(claim.box, known.shape, strict=True)):
        raise Changed(f"{array.name}: it has shrunk to {known.shape}; open it again")


def _home(array: ChunkedArray) -> Folder:
    return array.volume if isinstance(array, Scale) else array.folder


async def _metadata(array: ChunkedArray, context: ReadContext = FOREGROUND) -> Fetched | None:
    return await _home(array).read(
        MARKERS[array.format], limit=limits.METADATA_BYTES, context=context
    )


def _described(array: ChunkedArray, document: dict[str, Any]) -> ChunkedArray:
    level = 0
    if isinstance(array, Scale):
        scales = expect(document.get("scales"), list, "scales")
        keys = [expect(scale, dict, "a scale").get("key") for scale in scales]
        if array.settings["key"] not in keys:
            raise Changed(f"{array.name}: this scale is no longer listed")
        level = keys.index(array.settings["key"])
    return array_of(_home(array), array.format, {MARKERS[array.format]: document}, level)


def _layout(found: ChunkedArray) -> dict[str, Any]:
    """What decides the names and bytes of chunks, in whatever words a library has stored it."""
    layout: dict[str, Any] = {"dtype": found.dtype, "chunk shape": found.chunk_shape}
    if isinstance(found, Scale):
        return layout | {key: found.settings.get(key) for key in _SCALE_KEYS}
    if isinstance(found, N5Array):
        return layout | {"codec": found.compression["type"]}
    assert isinstance(found, ZarrArray)
    metadata = found.metadata
    return layout | {
        "fill value": metadata.fill.tobytes(),
        "key encoding": metadata.keys.key((0,) * len(found.shape)),
        "codec": _coding(metadata.codec),
    }


def _coding(codec: ChunkCodec) -> object:
    """A compressor's settings are left out: its streams tell them."""
    if isinstance(codec, FilterCodec):
        return _coding(codec.outer), _coding(codec.inner)
    assert isinstance(codec, DenseCodec | ShardCodec)
    codecs = [each.name for each in codec.pipeline.codecs]
    if isinstance(codec, DenseCodec):
        return codecs, codec.layout.dtype, codec.layout.strides
    return codecs, codec.shape, codec.index_at_start, codec.index_size, _coding(codec.inner)
