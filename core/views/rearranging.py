"""`take=`, `transpose=`, `broadcast=` and `shard=`, each as its namesake in NumPy."""

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Verb
from arrayfs.core.views.arguments import parse_axis, parse_index, parse_integer, split_arguments
from arrayfs.core.views.indexed import Pick, reindex, whole_axes
from arrayfs.core.views.scattered import Indices


def _along(array: Array, axis: int, indices: Indices) -> Array:
    picks = whole_axes(array)
    picks[axis] = Pick(axis, indices)
    return reindex(array, picks, {})


async def take_view(array: Array, arguments: str) -> Array:
    name, *items = split_arguments(arguments)
    axis = parse_axis(name, array)
    if not items:
        raise BadRequest("the axis must be followed by at least one index")
    return _along(array, axis, tuple(parse_index(item, array, axis) for item in items))


async def transpose_view(array: Array, arguments: str) -> Array:
    picks = whole_axes(array)
    if not arguments:
        return reindex(array, picks[::-1], {})
    items = split_arguments(arguments)
    order = [parse_axis(item, array) for item in items if item != "..."]
    if items.count("...") == 1:
        at = items.index("...")
        order[at:at] = [axis for axis in range(len(picks)) if axis not in order]
    if sorted(order) != list(range(len(picks))):
        raise BadRequest(f"each of the {len(picks)} axes must be named once")
    return reindex(array, [picks[axis] for axis in order], {})


async def broadcast_view(array: Array, arguments: str) -> Array:
    shape = [parse_integer(item, "a size") for item in split_arguments(arguments)]
    if not all(0 <= size <= limits.FILE_BYTES for size in shape):
        raise BadRequest("each size must be at least 0, and below 2^63")
    new = len(shape) - len(array.shape)
    if new < 0 or any(a not in (1, b) for a, b in zip(array.shape, shape[new:], strict=True)):
        raise BadRequest(f"the shape {list(array.shape)} cannot be broadcast to {shape}")
    picks, fixed = whole_axes(array), {}
    for number, (axis, size) in enumerate(zip(array.axes, shape[new:], strict=True)):
        if size != axis.size:
            picks[number], fixed[number] = Pick(None, range(size), label=axis.label), 0
    return reindex(array, [*(Pick(None, range(size)) for size in shape[:new]), *picks], fixed)


async def shard_view(array: Array, arguments: str) -> Array:
    items = split_arguments(arguments)
    if len(items) not in (2, 3):
        raise BadRequest("it takes a part, the number of parts, and perhaps an axis")
    part, parts = parse_integer(items[0], "the part"), parse_integer(items[1], "the count of parts")
    if not 0 <= part < parts:
        raise BadRequest(f"there is no part {part} of {parts}; parts are counted from 0")
    axis = parse_axis(items[2] if items[2:] else "0", array)
    each, longer = divmod(array.shape[axis], parts)
    start = part * each + min(part, longer)
    return _along(array, axis, range(start, start + each + (part < longer)))


TAKE = Verb("take", Array, "take=AXIS,7,2,9", take_view)
TRANSPOSE = Verb("transpose", Array, "transpose=2,1,0", transpose_view)
BROADCAST = Verb("broadcast", Array, "broadcast=8,512,512", broadcast_view)
SHARD = Verb("shard", Array, "shard=I,N[,AXIS]", shard_view)
