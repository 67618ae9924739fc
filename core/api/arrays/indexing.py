"""From a NumPy index to the views that give the same."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

Step: TypeAlias = str | NDArray[np.int64]
"""A view as in a path, or the coordinates of `Points`."""


def spell_axis(axis: int | str) -> str:
    """A label is escaped whole if it could pass for a position."""
    if not isinstance(axis, str):
        return str(operator.index(axis))
    if axis.strip("+-.0123456789"):
        return quote(axis, safe="")
    return "".join(f"%{byte:02X}" for byte in axis.encode())


def spell_basic(index: Any) -> str:
    """As the arguments of `slice=` or `box=`. A dict gives items by label."""
    if isinstance(index, Mapping):
        return ",".join(f"{spell_axis(k)}={_spell(item)}" for k, item in index.items()) or "..."
    return ",".join(map(_spell, index if isinstance(index, tuple) else (index,))) or "..."


def _spell(item: Any) -> str:
    if isinstance(item, slice):
        return ":".join(map(_spell, (item.start, item.stop, item.step)))
    if isinstance(item, bool):
        raise TypeError("a lazy array cannot be indexed by True or False")
    return "..." if item is ... else "None" if item is None else str(operator.index(item))


def views_for(index: Any, shape: Sequence[int]) -> list[Step]:
    given = index if isinstance(index, tuple) else (index,)
    if not any(map(_is_list, given)):
        return ["slice=" + spell_basic(index)]
    items = [np.asarray(item) if _is_list(item) else item for item in given]
    left_out = len(shape) - sum(map(_axes_taken, items))
    if left_out < 0:
        raise IndexError(f"too many indices for an array of {len(shape)} axes")
    basic: list[Any] = []
    lists: dict[int, NDArray[np.int64]] = {}  # By the axis of the result of `basic`.
    source = result = 0
    for item in items:
        width = left_out if item is ... else _axes_taken(item)
        if _is_list(item):
            lists |= dict(enumerate(_coordinates(item, shape[source : source + width]), result))
        basic += [slice(None)] * width if _is_list(item) else [item]
        source += width
        result += 1 if item is None else 0 if _is_integer(item) else width
    try:
        points = np.broadcast_shapes(*(each.shape for each in lists.values()))
    except ValueError as error:
        raise IndexError(f"the lists of indices do not match: {error}") from None
    # Where a slice parts lists or integers from each other, NumPy puts the lists' axes first.
    fancy = [at for at, item in enumerate(items) if _is_list(item) or _is_integer(item)]
    place = min(lists) if fancy[-1] - fancy[0] < len(fancy) else 0
    to_front = f"transpose={','.join(map(str, lists))},..."
    steps: list[Step] = ["slice=" + spell_basic(tuple(basic))]
    if _is_product(list(lists.values())):
        steps += [spell_take(axis, each.ravel().tolist()) for axis, each in lists.items()]
        return steps if place else [*steps, to_front]
    order = [*range(len(points), len(points) + place), *range(len(points))]
    coordinates = np.stack(np.broadcast_arrays(*lists.values()))
    return [*steps, to_front, coordinates, f"transpose={','.join(map(str, order))},..."]


def _is_product(lists: Sequence[NDArray[Any]]) -> bool:
    """Whether each runs along an axis of its own without a repeat, as from `numpy.ix_`."""
    return all(
        each.ndim == len(lists) and each.shape[axis] == each.size == len(np.unique(each))
        for axis, each in enumerate(lists)
    )


def spell_take(axis: int | str, indices: Sequence[int]) -> str:
    if not len(indices):
        return f"slice={spell_axis(axis)}=0:0"
    return f"take={spell_axis(axis)},{','.join(map(_spell, indices))}"


def _coordinates(given: NDArray[Any], sizes: Sequence[int]) -> Sequence[NDArray[np.int64]]:
    """The indices that an array of integers or booleans gives on each axis that it takes."""
    if given.dtype == bool:
        if given.shape != tuple(sizes):
            raise IndexError(f"booleans of the shape {given.shape} do not match the sizes {sizes}")
        return np.nonzero(given)
    if given.size and given.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers or booleans, not {given.dtype}")
    (size,) = sizes
    if (outside := given[(given < -size) | (given >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return [given.astype(np.int64) % max(1, size)]


def _axes_taken(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return item is not None and item is not ...


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _is_integer(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice) or _is_list(item))
