"""`slice=`: NumPy's basic indexing."""

from arrayfs.core.arrays.array import Array
from arrayfs.core.content import Verb
from arrayfs.core.errors import BadRequest, brief
from arrayfs.core.views.arguments import parse_integer, split_arguments
from arrayfs.core.views.indexed import Pick, reindex

_NEW_AXIS = ("None", "newaxis")


async def slice_view(array: Array, arguments: str) -> Array:
    picks: list[Pick] = []
    fixed: dict[int, int] = {}
    axis = 0
    for item in _one_for_each_axis(split_arguments(arguments), len(array.shape)):
        if item in _NEW_AXIS:
            picks.append(Pick(None, range(1)))
            continue
        size = array.shape[axis]
        if ":" in item:
            picks.append(Pick(axis, range(size)[_parse_slice(item)]))
        else:
            index = parse_integer(item, "an index")
            if not -size <= index < size:
                raise BadRequest(f"index {index} is out of bounds for axis {axis} of size {size}")
            fixed[axis] = index % size
        axis += 1
    return reindex(array, picks, fixed)


def _one_for_each_axis(items: list[str], rank: int) -> list[str]:
    if items.count("...") > 1:
        raise BadRequest("only one ... is allowed")
    given = sum(item not in (*_NEW_AXIS, "...") for item in items)
    if given > rank:
        raise BadRequest(f"too many indices: {given} for an array of {rank} axes")
    at = items.index("...") if "..." in items else len(items)
    return items[:at] + [":"] * (rank - given) + items[at + 1 :]


def _parse_slice(item: str) -> slice:
    parts = [part.strip() for part in item.split(":")]
    if len(parts) > 3:
        raise BadRequest(f"{brief(item)} has more parts than start:stop:step")
    bounds = [None if part in ("", "None") else parse_integer(part, "a bound") for part in parts]
    if bounds[2:] == [0]:
        raise BadRequest("a step cannot be 0")
    return slice(*bounds)


SLICE = Verb("slice", Array, "slice=10:20,0:64:2,5", slice_view)
