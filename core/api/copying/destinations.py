"""Planning a copy's destination: a new array or a new level of a pyramid, and its metadata."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from arrayfs.core.api.arrays.creation import prepare_array
from arrayfs.core.base.errors import BadRequest, Exists
from arrayfs.core.base.limits import MiB
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array, View, declares_segmentation, describe_unit
from arrayfs.core.model.axes import NANOMETRES
from arrayfs.core.model.cf import missing_values
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.multiscale import Level
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.recognition import open_folder
from arrayfs.core.numeric.dtypes import kind_of
from arrayfs.core.views.indexed import Indexed, Pick, reindex, whole_axes
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.writer import ArrayWriter, Destination, NewLevel, Note

_LEVEL = re.compile(r"(.*?)/?@/+scale=([^/]*)/*", re.DOTALL)
_KEPT_BYTES = 512 * MiB  # A chunk or shard is put together in memory.
# Attributes that describe the stored array rather than its data. What they say is written anew.
_STRUCTURAL = {"_ARRAY_DIMENSIONS", "dimension_units", "_FillValue", "multiscales", "ome"}


@dataclass(frozen=True)
class CopyOptions:
    """The options of `arrayfs copy`. One that is left empty gets a default."""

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
    if source.dtype.hasobject:
        raise BadRequest(
            f"{source.name}: strings of variable length cannot be copied. Add /cast=U64 to the "
            "source, or /cast=S64 for bytes, with a width that holds the longest; or save its "
            "data.json"
        )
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
    attributes = {key: value for key, value in source.attributes.items() if key not in dropped}
    if isinstance(ome := source.attributes.get("ome"), dict) and "omero" in ome:
        attributes["omero"] = ome["omero"]
    if source.is_segmentation and not declares_segmentation(attributes):
        attributes["type"] = "segmentation"
    if "fill_value" not in writer.features and kind_of(source.dtype) in "iuf":
        markers = missing_values(source).tolist()
        if markers:  # JSON has no number for NaN.
            attributes["_FillValue"] = markers[0] if math.isfinite(markers[0]) else str(markers[0])
    spec = ArraySpec(
        source.shape,
        source.dtype,
        chunks,
        shards,
        format,
        options.codec,
        labels=labels,
        units=[describe_unit(axis) if axis.spacing else None for axis in source.axes],
        attributes=attributes,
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


def _is_translated(array: Array) -> bool:
    """Whether the stored array, rather than a crop of it, has a translation."""
    while isinstance(array, View) and not array.is_transparent:
        array = array.base
    return any(axis.translation for axis in array.axes)


def split_level(url: str) -> tuple[str, int | None]:
    """`vol@/scale=2` is `vol` and 2."""
    if found := _LEVEL.fullmatch(url):
        if not re.fullmatch("[0-9]{1,4}", found[2]):
            raise BadRequest(f"{url}: a new level is named by its number, as in scale=1")
        return found[1] or ".", int(found[2])
    if re.search("@(/|$)", url):
        raise BadRequest(f"{url}: a copy goes to a plain path, or to PYRAMID@/scale=NUMBER")
    return url, None


async def plan_destination(
    folder: Folder, level: int | None, source: Array, options: CopyOptions, note: Note
) -> Destination:
    writers = registry.writers()
    kinds = " and ".join({w.pyramid_name: w for w in reversed(writers.values()) if w.pyramid_name})
    pyramid = None if level is None else await open_folder(folder)
    if isinstance(pyramid, Checkpoint) and list((await pyramid.tensors()).names()) == ["0"]:
        pyramid = None  # A first level, whose copy was stopped just before the group's metadata.
    if pyramid and level is not None:
        writer = writers.get(pyramid.format)
        if not (isinstance(pyramid, Level) and writer and writer.pyramid_name):
            raise BadRequest(
                f"{folder.locate()}: levels are added to {kinds}, and this is neither; "
                "to begin a pyramid, copy to NEW@/scale=0"
            )
        new = await _next_level(folder, pyramid, level, source, options, note)
        return writer.next_level(prepare_array, folder, new)
    if level:
        raise BadRequest(f"{folder.locate()}: there is no pyramid; its first level is scale=0")
    writer = writers.get(options.format) or registry.writer_by_suffix(folder.locate())
    spec = await spec_for(source, writer, options, note)
    if level is None:
        if _is_translated(source):
            note("the translation is not kept; an image made by a copy to NEW@/scale=0 has one")
        return prepare_array(folder, spec).as_destination()
    if not writer.pyramid_name:
        raise BadRequest(f"pyramids are made in {kinds}, not in {writer.name}")
    return writer.first_level(prepare_array, folder, spec, source)


async def _next_level(
    folder: Folder, finest: Level, number: int, source: Array, options: CopyOptions, note: Note
) -> NewLevel:
    keys, format = finest.pyramid.keys, finest.format
    if number != len(keys):
        raise (Exists if number < len(keys) else BadRequest)(
            f"{folder.locate()}: it has the levels 0 to {len(keys) - 1}, so the next is "
            f"scale={len(keys)}"
        )
    if options.format not in ("", format):
        raise BadRequest(f"{folder.locate()}: its levels are {format}, not {options.format}")
    source, last = with_channels(source, format), await finest.pyramid.level(number - 1)
    _check_coarser(folder, source, last, writer := registry.writers()[format])
    if not options.chunks and not options.shards:
        chunks, shards = await layout_of(last, format)
        options = dataclasses.replace(options, chunks=chunks, shards=shards)
    spec = await spec_for(source, writer, options, note)
    return NewLevel(spec, finest, last, _factors(source, finest))


def _check_coarser(folder: Folder, source: Array, last: Array, writer: ArrayWriter) -> None:
    subject = f"{folder.locate()}: a new level"
    if source.dtype != last.dtype:
        raise BadRequest(f"{subject} must be {last.dtype} like the others, not {source.dtype}")
    smaller = len(source.shape) == len(last.shape) and all(
        map(int.__le__, source.shape, last.shape)
    )
    if not smaller or source.shape == last.shape or not all(source.shape):
        raise BadRequest(
            f"{subject} must be smaller than the last, {last.shape}, not {source.shape}"
        )
    for ours, theirs in zip(source.axes, last.axes, strict=True):
        if ours.label and theirs.label and ours.label != theirs.label:
            raise BadRequest(f"{subject} has the axis {ours.label} in place of {theirs.label}")
    if (axis := writer.channel_axis) is not None and source.shape[axis] != last.shape[axis]:
        raise BadRequest(f"{subject} must keep all {last.shape[axis]} channels")


def _factors(source: Array, finest: Array) -> list[float]:
    """How much coarser each axis is: by the spacings where they compare, or else by the sizes."""
    factors = []
    for ours, theirs in zip(source.axes, finest.axes, strict=True):
        lengths = [NANOMETRES.get(unit) if unit else None for unit in (ours.unit, theirs.unit)]
        if ours.spacing and theirs.spacing and lengths[0] and lengths[1]:
            factors.append(ours.spacing * lengths[0] / (theirs.spacing * lengths[1]))
        elif ours.spacing and theirs.spacing and ours.unit == theirs.unit:
            factors.append(ours.spacing / theirs.spacing)
        else:
            ratio = theirs.size / ours.size
            near = (1 << (round(ratio) - 1).bit_length(), round(ratio))
            factors.append(next((n for n in near if abs(theirs.size / n - ours.size) < 1), ratio))
    return factors
