"""Where a copy goes: a new array, or a new level of a pyramid."""

import dataclasses
import re

from arrayfs.core.api.arrays.creation import prepare_array
from arrayfs.core.api.copying.spec import CopyOptions, layout_of, spec_for, with_channels
from arrayfs.core.base.errors import BadRequest, Exists
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.multiscale import Level
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.recognition import open_folder
from arrayfs.core.writing.spec import NANOMETRES
from arrayfs.core.writing.writer import ArrayWriter, Destination, NewLevel, Note

_LEVEL = re.compile(r"(.*?)/?@/+scale=([^/]*)/*", re.DOTALL)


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
    if isinstance(pyramid, Checkpoint) and [each.name for each in pyramid.tensors] == ["0"]:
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
