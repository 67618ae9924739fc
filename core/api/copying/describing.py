"""The spec of a copy: what is asked for, and of the source all that the format can hold."""

import base64
import dataclasses
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import MiB
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.encoding import v3_missing
from arrayfs.core.model.array import Array, View, describe_unit
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.views.indexed import Indexed, Pick, reindex, whole_axes
from arrayfs.core.writing.documents import NANOMETRES
from arrayfs.core.writing.spec import ArraySpec

Note = Callable[[str], None]

_KEPT_BYTES = 512 * MiB  # A chunk or shard is put together in memory.
_XYZ = ("x", "y", "z", "channel")
# Attributes that describe the stored array rather than its data. What they say is written anew.
_STRUCTURAL = {"_ARRAY_DIMENSIONS", "dimension_units", "_FillValue", "multiscales", "ome"}
_OF_FORMAT = {
    "n5": {
        *("n5", "dimensions", "blockSize", "dataType", "compression", "axes", "scales"),
        *("resolution", "pixelResolution", "downsamplingFactors", "transform"),
    },
    "precomputed": {
        *("@type", "data_type", "num_channels", "scales"),
        *("mesh", "skeletons", "segment_properties"),  # Folders, which are not copied.
    },
}


@dataclass(frozen=True)
class Wishes:
    """What is left empty gets a default."""

    format: str = ""
    chunks: Sequence[int] = ()
    shards: Sequence[int] = ()
    codec: str = ""


def fitted(source: Array, format: str) -> Array:
    """Precomputed always has an axis of channels."""
    if format != "precomputed" or len(source.shape) != 3:
        return source
    return reindex(source, [*whole_axes(source), Pick(None, range(1))], {})


async def spec_for(source: Array, wishes: Wishes, note: Note) -> ArraySpec:
    """`wishes` name a format. What is lost is told to `note`."""
    format, stored, source = wishes.format, _unchanged(source), fitted(source, wishes.format)
    chunks, shards = (
        _per_axis(wishes.chunks, source, format),
        _per_axis(wishes.shards, source, format),
    )
    if stored and not chunks and not shards:
        chunks, shards = await layout_of(stored, format)
        chunks = _per_axis(chunks, source, format)
    spec = ArraySpec(
        source.shape,
        source.dtype,
        (*chunks[:3], source.shape[3]) if format == "precomputed" and len(chunks) == 4 else chunks,
        shards,
        format,
        wishes.codec,
        labels=[axis.label for axis in source.axes],
        units=[describe_unit(axis) if axis.spacing else None for axis in source.axes],
        attributes=_attributes(source, format),
    )
    if len(named := list(filter(None, spec.labels))) > len(set(named)):
        note("the labels are not kept, since two are the same")
        spec = dataclasses.replace(spec, labels=())
    if any(axis.unit and not axis.spacing for axis in source.axes):
        note("the units of axes that have no spacing are not kept")
    if format == "precomputed":
        return _as_precomputed(spec, source, note)
    if any(origin := [axis.origin for axis in source.axes]):
        note(f"the origin {origin} is not kept, since {format} has none")
    if format == "n5":
        return spec
    return dataclasses.replace(spec, fill_value=_fill_value(source, format))


async def layout_of(array: Array, format: str) -> tuple[Sequence[int], Sequence[int]]:
    """The chunks and shards of a stored array, as far as they suit a copy in `format`."""
    described = await array.describe()
    chunks = described["chunks"]
    shards = described.get("shards", ()) if format == array.format == "zarr3" else ()
    if math.prod(chunks) * array.dtype.itemsize > _KEPT_BYTES:
        return (), ()
    return chunks, shards if math.prod(shards) * array.dtype.itemsize <= _KEPT_BYTES else ()


def _per_axis(sizes: Sequence[int], source: Array, format: str) -> Sequence[int]:
    """One number is for every axis, and -1 is a whole axis."""
    if len(sizes) == 1:
        sizes = [min(sizes[0], max(1, n)) for n in source.shape]
    if format == "precomputed" and len(sizes) == 3:
        sizes = [*sizes, -1]
    if len(sizes) != len(source.shape):
        return tuple(sizes)  # For the spec to refuse.
    return tuple(
        max(1, n) if size == -1 else size for size, n in zip(sizes, source.shape, strict=True)
    )


def _unchanged(array: Array) -> ChunkedArray | None:
    """The chunked array that `array` shows with every element in its place."""
    shape = array.shape
    while isinstance(array, View) and array.shape == shape:
        if isinstance(array, Indexed) and list(array.picks) != whole_axes(array.base):
            return None
        array = array.base
    return array if isinstance(array, ChunkedArray) and array.shape == shape else None


def _attributes(source: Array, format: str) -> dict[str, Any]:
    dropped = {*_STRUCTURAL, *_OF_FORMAT.get(source.format, ()), *_OF_FORMAT.get(format, ())}
    if "n5" in (source.format, format) and isinstance(source.attributes.get("units"), list):
        dropped.add("units")
    if (source.format == "precomputed") != (format == "precomputed"):
        dropped.add("type")
    kept = {key: value for key, value in source.attributes.items() if key not in dropped}
    if format == "zarr3" and (missing := v3_missing(source)) is not None:
        kept["_FillValue"] = missing
    return kept


def _fill_value(source: Array, format: str) -> Any:
    """None in zarr v2 unless a value means "unknown", since xarray takes the fill value so."""
    if format == "zarr2" and (missing := v3_missing(source)) is not None:
        return (
            struct.unpack("<d", base64.b64decode(missing))[0] if type(missing) is str else missing
        )
    stored = source
    while isinstance(stored, View) and stored.base.dtype == source.dtype:
        stored = stored.base
    if isinstance(stored, ZarrArray) and np.any(np.frombuffer(stored.metadata.fill.tobytes(), "B")):
        return stored.metadata.fill
    return None


def _as_precomputed(spec: ArraySpec, source: Array, note: Note) -> ArraySpec:
    labels = tuple(label.lower() for label in spec.labels)
    if len(labels) == 4 and labels[:3] != _XYZ[:3] and set(_XYZ[:3]) <= set(labels):
        order = [spec.labels[labels.index(label)] for label in _XYZ[:3]]
        order += [label for label in spec.labels if label and label not in order]
        raise BadRequest(
            f"precomputed has the axes x, y, z and channel, in that order; add "
            f"/transpose={','.join(order)} to the source"
        )
    if any(label not in ("", ours, ours[0]) for label, ours in zip(labels, _XYZ, strict=False)):
        note("the labels are not kept, since those of precomputed are x, y, z and channel")
    units = list(spec.units)
    if any(axis.unit not in NANOMETRES for axis in source.axes[:3]):
        note("the units are not kept, since precomputed has only lengths")
        units = []
    return dataclasses.replace(
        spec, labels=(), units=units, origin=[axis.origin for axis in source.axes]
    )
