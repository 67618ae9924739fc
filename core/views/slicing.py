"""`slice=`: NumPy's basic indexing. `box=`: the same in the array's own coordinates."""

from collections.abc import Callable

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Verb
from arrayfs.core.views.arguments import (
    parse_axis,
    parse_index,
    parse_integer,
    parse_slice,
    split_arguments,
)
from arrayfs.core.views.indexed import Pick, reindex

_NEW_AXIS = ("None", "newaxis")


async def slice_view(array: Array, arguments: str) -> Array:
    def choose(axis: int, item: str) -> Pick | int:
        if ":" in item:
            return Pick(axis, range(array.shape[axis])[parse_slice(item)])
        return parse_index(item, array, axis)

    return _index(array, arguments, choose)


async def box_view(array: Array, arguments: str) -> Array:
    def choose(axis: int, item: str) -> Pick | int:
        low = array.axes[axis].origin
        high = low + array.shape[axis]
        outside = BadRequest(f"{item} is out of bounds for axis {axis}, which covers {low}:{high}")
        if ":" not in item:
            if not low <= (index := parse_integer(item, "a coordinate")) < high:
                raise outside
            return index - low
        given = parse_slice(item)
        step = given.step or 1
        # Going down, the ends are the last coordinate and the one before the first.
        first, last = (low, high) if step > 0 else (high - 1, low - 1)
        start = first if given.start is None else given.start
        stop = last if given.stop is None else given.stop
        if not all(min(first, last) <= end <= max(first, last) for end in (start, stop)):
            raise outside
        if (stop - start) * step < 0:
            raise BadRequest(f"{item} ends before it starts")
        origin = abs(start) // abs(step) * (1 if start * step > 0 else -1)  # As in TensorStore.
        return Pick(axis, range(start - low, stop - low, step), origin)

    return _index(array, arguments, choose)


def _index(array: Array, arguments: str, choose: Callable[[int, str], Pick | int]) -> Array:
    picks: list[Pick] = []
    fixed: dict[int, int] = {}
    for axis, item in _items_by_axis(array, split_arguments(arguments)):
        if axis is None:
            picks.append(Pick(None, range(1)))
        elif isinstance(chosen := choose(axis, item), Pick):
            picks.append(chosen)
        else:
            fixed[axis] = chosen
    return reindex(array, picks, fixed)


def _items_by_axis(array: Array, items: list[str]) -> list[tuple[int | None, str]]:
    """Every axis in order with its item, and None for each new axis."""
    placed = [item for item in items if "=" not in item]
    if placed.count("...") > 1:
        raise BadRequest("only one ... is allowed")
    rank, count = len(array.shape), sum(item not in (*_NEW_AXIS, "...") for item in placed)
    if count > rank:
        raise BadRequest(f"too many indices: {count} for an array of {rank} axes")
    at = placed.index("...") if "..." in placed else len(placed)
    placed[at : at + 1] = ["..."] * (rank - count)
    axes = iter(range(rank))
    order = [None if item in _NEW_AXIS else next(axes) for item in placed]
    given = {axis: item for axis, item in zip(order, placed, strict=True) if item != "..."}
    for label, _, item in (item.rpartition("=") for item in items if "=" in item):
        if (axis := parse_axis(label.strip(), array)) in given:
            raise BadRequest(f"axis {label} is given twice")
        given[axis] = item.strip()
    return [(axis, given.get(axis, ":")) for axis in order]


SLICE = Verb("slice", Array, "slice=10:20,0:64:2,5 or slice=z=5", slice_view)
BOX = Verb("box", Array, "box=1000:1100,2000:2100,40", box_view)
