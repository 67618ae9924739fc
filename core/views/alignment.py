"""Making the parts of a join agree in axes, coordinates and meaning, or refusing them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge, brief
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array, Axis, FindCoordinate, View, describe_unit
from arrayfs.core.model.axes import NANOMETRES
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.calendars import TimeUnits, calendar_name
from arrayfs.core.numeric.dtypes import kind_of, widened
from arrayfs.core.views.cast import cast
from arrayfs.core.views.decode import Decoded, decode
from arrayfs.core.views.downsample import Downsampled, downsample
from arrayfs.core.views.indexed import Indexed, Pick, reindex, whole_axes

_MEANING = (*cf.SCALING_KEYS, "_Unsigned", "units", "calendar")
_SYNONYMS = {"kelvin": "K", "degK": "K", "celsius": "degC", "Celsius": "degC", "meter": "m"}
_SYNONYMS |= {"meters": "m", "metre": "m", "metres": "m", "millibar": "hPa", "millibars": "hPa"}
_COMPASS = re.compile(r"degrees?_?(?:(n)(?:orth)?|(e)(?:ast)?)", re.IGNORECASE)


def in_same_order(parts: Sequence[Array]) -> list[Array]:
    """Transpose the parts to the order of the first one that has labels."""
    model = next((part for part in parts if any(_labels(part))), parts[0])
    wanted, result = _labels(model), []
    for part in parts:
        own = _labels(part)
        if own != wanted and sorted(own) == sorted(wanted) and len(set(own)) == len(own):
            part = reindex(part, [whole_axes(part)[own.index(label)] for label in wanted], {})
        elif len(own) == len(wanted) and any(
            ours and ours != theirs and (theirs or ours in wanted)
            for ours, theirs in zip(own, wanted, strict=True)
        ):
            raise BadRequest(f"{part.name} has the axes {own} where {model.name} has {wanted}")
        result.append(part)
    return result


def check_same_grid(parts: Sequence[Array], joined: int | None) -> None:
    """Views of one stored array are exempt: whoever joins those has chosen where they lie."""
    if len({part.name for part in parts}) == 1:
        return
    for number, _ in enumerate(parts[0].axes):
        measured = [part for part in parts if part.axes[number].spacing]
        for part in measured[1:]:
            ours, theirs = part.axes[number], measured[0].axes[number]
            if not _same_length(ours, ours.spacing, theirs, theirs.spacing):
                raise BadRequest(
                    f"axis {number} has steps of {describe_unit(ours)} in {part.name}, and of "
                    f"{describe_unit(theirs)} in {measured[0].name}"
                )
        placed = [part for part in parts if not _is_cropped(part) and number != joined]
        for part in placed[1:]:
            ours, theirs = part.axes[number], placed[0].axes[number]
            if not (ours.spacing or theirs.spacing or ours.position or theirs.position):
                if not _are_comparable(ours.unit, theirs.unit):
                    raise BadRequest(
                        f"axis {number} has the units {brief(ours.unit)} in {part.name}, and "
                        f"{brief(theirs.unit)} in {placed[0].name}"
                    )
            elif not _same_length(ours, ours.position, theirs, theirs.position):
                raise BadRequest(
                    f"axis {number} starts at {ours.position:g} in {part.name}, and at "
                    f"{theirs.position:g} in {placed[0].name}; to join them by index, "
                    "add slice=: to each path"
                )


def _are_comparable(ours: str, theirs: str) -> bool:
    """Whether coordinates in these units can be compared. Dates are decoded for that."""
    if not (ours and theirs) or _unit(ours) == _unit(theirs):
        return True
    if ours in NANOMETRES and theirs in NANOMETRES:
        return NANOMETRES[ours] == NANOMETRES[theirs]
    try:
        for units in ours, theirs:
            TimeUnits.of_dates(units, "proleptic_gregorian")
    except BadRequest:
        return False
    return True


def _is_cropped(array: Array) -> bool:
    while isinstance(array, View) and not isinstance(array, Indexed):
        array = array.base
    return isinstance(array, Indexed)


def _same_length(axis: Axis, length: float | None, other: Axis, theirs: float | None) -> bool:
    ratio = 1.0
    if axis.unit and other.unit and axis.unit != other.unit:
        if not (axis.unit in NANOMETRES and other.unit in NANOMETRES):
            return False
        ratio = NANOMETRES[axis.unit] / NANOMETRES[other.unit]
    return math.isclose((length or 0) * ratio, theirs or 0, rel_tol=1e-6)


def with_same_meaning(parts: Sequence[Array]) -> list[Array]:
    """The parts as they are if they are packed alike, and otherwise their physical values."""
    if len({_stated_meaning(part) for part in parts}) == 1:
        return list(parts)
    decoded = [decode(part) for part in parts]
    for key, normal in ("units", _unit), ("calendar", calendar_name):
        stated = [part for part in decoded if isinstance(part.attributes.get(key), str)]
        for part in stated[1:]:
            ours, theirs = part.attributes[key], stated[0].attributes[key]
            if normal(ours) != normal(theirs):
                raise BadRequest(
                    f"{part.name} has the {key} {brief(ours)} where {stated[0].name} has "
                    f"{brief(theirs)}"
                )
    if not any(isinstance(part, Decoded) for part in decoded):
        return decoded
    for part in decoded:
        if {kind_of(part.dtype), kind_of(decoded[0].dtype)} - set("iuf") and (
            part.dtype != decoded[0].dtype
        ):
            raise BadRequest(
                f"{part.name} decodes to {part.dtype} and {decoded[0].name} to "
                f"{decoded[0].dtype}, since their units or calendars differ"
            )
    dtype = np.result_type(*{widened(part.dtype) for part in decoded})
    return [cast(part, dtype) for part in decoded]


def _stated_meaning(array: Array) -> str:
    markers = cf.missing_values(array)
    stated = {key: array.attributes.get(key) for key in _MEANING}
    return repr((stated, sorted(set(markers[markers == markers].tolist()))))


def _unit(text: str) -> str:
    if found := _COMPASS.fullmatch(text):
        return f"degrees_{(found[1] or found[2]).upper()}"
    return _SYNONYMS.get(text, re.sub(r"\*\*|\^", "", text).strip())


async def coordinate_values(array: Array, axis: int, find: FindCoordinate) -> NDArray[Any] | None:
    """The physical values of the CF coordinate variable of an axis, as the views leave them."""
    found = await _coordinate(array, axis, find)
    if found is None or not found.shape[0]:
        return None
    if found.shape[0] * found.dtype.itemsize > limits.METADATA_BYTES:
        raise TooLarge(f"{found.name}: it has too many coordinates to compare")
    values = np.empty(found.shape, found.dtype)
    await found.read(regions.whole(found.shape), values)
    return values


def stored_array(array: Array) -> Array:
    """What lies under the views, which is where the coordinate variables are looked for."""
    while isinstance(array, View):
        array = array.base
    return array


async def labelled_coordinate(array: Array, find: FindCoordinate, label: str) -> Array | None:
    labels = _labels(array)
    return await _coordinate(array, labels.index(label), find) if label in labels else None


async def _coordinate(array: Array, axis: int, find: FindCoordinate) -> Array | None:
    if not isinstance(array, View):
        label = array.axes[axis].label
        found = await (array.find_coordinate or find)(label) if label else None
        if found is None or (found.shape, _labels(found)) != ((array.shape[axis],), [label]):
            return None
        try:
            return decode(found)
        except BadRequest:  # Times such as "months since" can still be compared as numbers.
            return found
    source = array.picks[axis].source if isinstance(array, Indexed) else axis
    if source is None or (below := await _coordinate(array.base, source, find)) is None:
        return None
    if isinstance(array, Indexed):
        return reindex(below, [array.picks[axis]._replace(source=0)], {})
    if isinstance(array, Downsampled):
        method = "min" if kind_of(below.dtype) in "biufMm" else "mode"
        return downsample(below, [array.factors[axis]], method)
    return below if array.shape == array.base.shape else None


def aligned(
    part: Array, axis: int, ours: NDArray[Any], model: Array, theirs: NDArray[Any]
) -> Array:
    """`part`, whose coordinates on `axis` are `ours`, in the order in which `model` has them."""
    if _same_coordinates(ours, theirs):
        return part
    if ours.shape == theirs.shape:
        order = np.argsort(ours)[np.argsort(np.argsort(theirs))]
        if _same_coordinates(ours[order], theirs):
            picks = whole_axes(part)
            picks[axis] = Pick(axis, tuple(order.tolist()))
            return reindex(part, picks, {})
    raise BadRequest(
        f"the coordinates of {part.axes[axis].label} differ: {part.name} has {len(ours)} from "
        f"{ours[0]} to {ours[-1]}, and {model.name} has {len(theirs)} from {theirs[0]} to "
        f"{theirs[-1]}"
    )


def _same_coordinates(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if ours.shape != theirs.shape or (len(kinds) > 1 and kinds - set("iuf")):
        return False
    if kinds == {"f"}:  # One store may hold as float32 what another holds as float64.
        narrow = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        return np.allclose(ours.astype(narrow), theirs.astype(narrow), 1e-12, 1e-12, True)
    return np.array_equal(ours, theirs)


def _labels(array: Array) -> list[str]:
    return [axis.label for axis in array.axes]
