"""The spec of a copy: the user's options, and as much of the source's metadata as can be kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from arrayfs.core.base.limits import MiB
from arrayfs.core.model.array import Array, View, describe_unit
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.namespace import registry
from arrayfs.core.views.indexed import Indexed, Pick, reindex, whole_axes
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.writer import ArrayWriter, Note

_KEPT_BYTES = 512 * MiB  # A chunk or shard is put together in memory.
# Attributes that describe the stored array rather than its data. What they say is written anew.
_STRUCTURAL = {"_ARRAY_DIMENSIONS", "dimension_units", "_FillValue", "multiscales", "ome"}


@dataclass(frozen=True)
class CopyOptions:
    """What is left empty gets a default."""

    format: str = ""
    chunks: Sequence[int] = ()
    shards: Sequence[int] = ()
    codec: str = ""


def with_channels(source: Array, format: str) -> Array:
    """Add an axis of one channel, if the format requires it and `source` has only the others."""
    if len(source.shape) != registry.writers()[format].channel_axis:
        return source
    return reindex(source, [*whole_axes(source), Pick(None, range(1))], {})


async def spec_for(
    source: Array, writer: ArrayWriter, options: CopyOptions, note: Note
) -> ArraySpec:
    format, stored, source = writer.name, _unchanged(source), with_channels(source, writer.name)
    chunks, shards = (_per_axis(each, source, writer) for each in (options.chunks, options.shards))
    if stored and not chunks and not shards:
        chunks, shards = await layout_of(stored, format)
        chunks = _per_axis(chunks, source, writer)
    if len(chunks) - 1 == len(source.shape) - 1 == writer.channel_axis:
        chunks = (*chunks[:-1], source.shape[-1])
    labels = [axis.label for axis in source.axes]
    if len(named := list(filter(None, labels))) > len(set(named)):
        note("the labels are not kept, since two are the same")
        labels = []
    if any(axis.unit and not axis.spacing for axis in source.axes):
        note("the units of axes that have no spacing are not kept")
    if any(origin := [axis.origin for axis in source.axes]) and "origin" not in writer.features:
        note(f"the origin {origin} is not kept, since {format} has none")
    dropped = _STRUCTURAL | writer.reserved_attributes(source, format)
    if former := registry.writers().get(source.format):
        dropped |= former.reserved_attributes(source, format)
    spec = ArraySpec(
        source.shape,
        source.dtype,
        chunks,
        shards,
        format,
        options.codec,
        labels=labels,
        units=[describe_unit(axis) if axis.spacing else None for axis in source.axes],
        attributes={key: value for key, value in source.attributes.items() if key not in dropped},
    )
    return writer.adapt(spec, source, note)


async def layout_of(array: Array, format: str) -> tuple[Sequence[int], Sequence[int]]:
    """The chunks and shards of a stored array, as far as they suit a copy in `format`."""
    described = await array.describe()
    chunks = described["chunks"]
    shards = described.get("shards", ()) if format == array.format else ()
    if math.prod(chunks) * array.dtype.itemsize > _KEPT_BYTES:
        return (), ()
    return chunks, shards if math.prod(shards) * array.dtype.itemsize <= _KEPT_BYTES else ()


def _per_axis(sizes: Sequence[int], source: Array, writer: ArrayWriter) -> Sequence[int]:
    """A single number applies to every axis, and -1 means the whole axis."""
    if len(sizes) == 1:
        sizes = [min(sizes[0], max(1, n)) for n in source.shape]
    if len(sizes) == writer.channel_axis:
        sizes = [*sizes, -1]
    if len(sizes) != len(source.shape):
        return tuple(sizes)  # `ArraySpec.completed` will refuse these.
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
