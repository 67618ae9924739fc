"""Which axes of an array are a picture's pages, rows, columns and colours."""

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.model.array import Array
from arrayfs.core.views.indexed import Pick, reindex, whole_axes

_COLOUR_LABELS = {"", "c", "channel", "channels", "band", "color", "colour", "rgb", "rgba"}


def as_pages(array: Array, file: str, *, stack: bool) -> Array:
    """`array` with exactly those four axes. Without `stack` there must be only one page."""
    refuse_empty(array, file)
    labels = [axis.label.lower() for axis in array.axes]
    left = [number for number, size in enumerate(array.shape) if size > 1]
    fixed = {number: 0 for number, size in enumerate(array.shape) if size == 1}

    def claim(candidates: list[int]) -> int | None:
        return left.pop(left.index(candidates[-1])) if candidates else None

    colours = [
        number
        for number in left
        if array.shape[number] in (3, 4)
        and labels[number] in _COLOUR_LABELS
        and (labels[number] or (number == left[-1] and len(left) > 2))
    ]
    colour = claim(colours if len(array.shape) > 2 else [])
    across, down = (claim([n for n in left if labels[n] == label]) for label in "xy")
    across = claim(left) if across is None else across
    down = claim(left) if down is None else down
    page = claim(left if stack else [])
    if left:
        mend = ",".join("0" if n in left else ":" for n in range(max(left) + 1))
        raise BadRequest(
            f"{array.name}: the shape {list(array.shape)} has too many axes for {file}; "
            f"choose a part first, as with slice={mend}/{file}"
        )
    picks = whole_axes(array)
    roles = (page, down, across, colour)
    return reindex(array, [Pick(None, range(1)) if n is None else picks[n] for n in roles], fixed)


def refuse_empty(array: Array, file: str) -> None:
    if 0 in array.shape:
        raise BadRequest(
            f"{array.name}: {file} cannot be empty, but the shape is {list(array.shape)}; "
            "use a wider slice=, or data.npy"
        )


def wrong_type(array: Array, file: str) -> BadRequest:
    """For an encoding of numbers, which can hold float64 and int64."""
    mend = {"c": "cast=float64 keeps the real part", "M": "use cast=int64", "m": "use cast=int64"}
    advice = mend.get(array.dtype.kind, "use data.npy, or cast=float64 if it holds numbers")
    return BadRequest(f"{array.name}: {file} cannot hold {array.dtype}; {advice}")


def ascii_unit(unit: str) -> str:
    """The micro sign has two code points, and neither fits in a header."""
    return unit.replace("\u00b5", "u").replace("\u03bc", "u").replace("\u00c5", "angstrom")
