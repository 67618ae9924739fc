"""Where a copy goes: a new array, or a new level of a precomputed or OME-Zarr pyramid."""

import dataclasses
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from arrayfs.core.api.copying import ome
from arrayfs.core.api.copying.describing import Note, Wishes, fitted, layout_of, spec_for
from arrayfs.core.base.errors import BadRequest, Exists
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.multiscale import Level
from arrayfs.core.namespace.recognition import open_folder
from arrayfs.core.writing.creating import Draft, draft
from arrayfs.core.writing.documents import NANOMETRES, array_of
from arrayfs.core.writing.spec import ArraySpec, format_by_suffix

_LEVEL = re.compile(r"(.*?)/?@/+scale=([^/]*)/*", re.DOTALL)


@dataclass(frozen=True)
class Destination:
    draft: Draft
    below: str
    """The path from the destination's URL to the draft's folder."""
    own: str
    """The path from there to the folder that is the copy's alone."""
    publish: Callable[[], Awaitable[None]]
    is_level: bool = False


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
    folder: Folder, level: int | None, source: Array, wishes: Wishes, note: Note
) -> Destination:
    pyramid = None if level is None else await open_folder(folder)
    if isinstance(pyramid, Checkpoint) and [each.name for each in pyramid.tensors] == ["0"]:
        pyramid = None  # A first level, whose copy was stopped just before the group's metadata.
    if pyramid and level is not None:
        if not isinstance(pyramid, Level) or pyramid.format == "n5":
            raise BadRequest(
                f"{folder.locate()}: levels are added to precomputed and OME-Zarr, and this is "
                "neither; to begin a pyramid, copy to NEW@/scale=0"
            )
        return await _next_level(folder, pyramid, level, source, wishes, note)
    if level:
        raise BadRequest(f"{folder.locate()}: there is no pyramid; its first level is scale=0")
    wishes = dataclasses.replace(wishes, format=wishes.format or format_by_suffix(folder.locate()))
    spec = await spec_for(source, wishes, note)
    if level is None or wishes.format == "precomputed":
        new = _draft(folder, spec)
        return Destination(new, "", "", partial(new.publish, exist_ok=True))
    if wishes.format == "n5":
        raise BadRequest("pyramids are made in precomputed and OME-Zarr, not in n5")
    image = ome.new_image(source)
    names = [axis["name"] for axis in image["axes"]]
    new = _draft(folder.child("0"), dataclasses.replace(spec, labels=names), nested=True)
    return Destination(new, "0", "", partial(ome.publish_first, folder, new, image), True)


def _draft(folder: Folder, spec: ArraySpec, nested: bool = False) -> Draft:
    new = draft(folder, spec)
    if v2 := new.documents.get(".zarray"):
        v2 |= {"fill_value": None} if spec.fill_value is None else {}
        v2 |= {"dimension_separator": "/"} if nested else {}  # As OME-Zarr requires.
    return Draft(folder, new.documents, array_of(folder, spec.format, new.documents))


async def _next_level(
    folder: Folder, finest: Level, number: int, source: Array, wishes: Wishes, note: Note
) -> Destination:
    keys, format = finest.pyramid.keys, finest.format
    if number != len(keys):
        raise (Exists if number < len(keys) else BadRequest)(
            f"{folder.locate()}: it has the levels 0 to {len(keys) - 1}, so the next is "
            f"scale={len(keys)}"
        )
    if wishes.format not in ("", format):
        raise BadRequest(f"{folder.locate()}: its levels are {format}, not {wishes.format}")
    source, last = fitted(source, format), await finest.pyramid.level(number - 1)
    _check_coarser(folder, source, last)
    wishes = dataclasses.replace(wishes, format=format)
    if not wishes.chunks and not wishes.shards:
        chunks, shards = await layout_of(last, format)
        wishes = dataclasses.replace(wishes, chunks=chunks, shards=shards)
    factors = _factors(source, finest)
    if isinstance(last.base, Scale):
        if last.base.settings["encoding"] == "compressed_segmentation" and not wishes.codec:
            wishes = dataclasses.replace(wishes, codec="compressed_segmentation")
        units = [
            f"{(a.spacing or 1) * f:.15g} nm" for a, f in zip(finest.axes, factors, strict=True)
        ]
        spec = dataclasses.replace(await spec_for(source, wishes, note), units=units)
        new = _draft(folder, spec)
        if (key := new.documents["info"]["scales"][0]["key"]) in keys:
            raise Exists(f"{folder.locate()}: it has a level of the resolution {key} already")
        return Destination(new, "", key, new.publish_level, True)
    key = ome.next_key(keys)
    spec = await spec_for(source, wishes, note)
    labels = [axis.label for axis in finest.axes]
    spec = dataclasses.replace(spec, labels=labels, units=(), attributes=last.base.attributes)
    own = {k: v for k, v in spec.attributes.items() if k != "dimension_units"}
    new = _draft(folder.child(key), dataclasses.replace(spec, attributes=own), nested=True)
    publish = partial(ome.publish_next, folder, new, keys, key, factors)
    return Destination(new, key, "", publish, True)


def _check_coarser(folder: Folder, source: Array, last: Array) -> None:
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
    if last.format == "precomputed" and source.shape[3] != last.shape[3]:
        raise BadRequest(f"{subject} must keep all {last.shape[3]} channels")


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
