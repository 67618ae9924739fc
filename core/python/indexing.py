"""From a NumPy index to the views that give the same."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray


def spell_axis(axis: int | str) -> str:
    return quote(axis, safe="") if isinstance(axis, str) else str(operator.index(axis))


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


def views_for(index: Any, shape: Sequence[int]) -> list[str]:
    """Basic indexing; or with it one list of indices or booleans, or the lists of `numpy.ix_`."""
    items = list(index) if isinstance(index, tuple) else [index]
    lists = {at: np.asarray(item) for at, item in enumerate(items) if _is_list(item)}
    if not lists:
        return ["slice=" + spell_basic(index)]
    for place, each in enumerate(lists.values()):
        spread = [size for axis, size in enumerate(each.shape) if axis != place]
        if each.ndim != len(lists) or any(size != 1 for size in spread):
            raise IndexError(
                "a lazy array takes one flat list of indices or booleans, or those of numpy.ix_; "
                "for single points, read() a box around them first"
            )
    left_out = len(shape) - sum(item is not None and item is not ... for item in items)
    views = ["slice=" + spell_basic(tuple(slice(None) if _is_list(i) else i for i in items))]
    source, result, taken = 0, 0, []
    for at, item in enumerate(items):
        if at in lists and source < len(shape):
            views.append(spell_take(result, _indices(lists[at].ravel(), shape[source])))
            taken.append(result)
        source += left_out if item is ... else item is not None
        result += left_out if item is ... else not _is_integer(item)
    # Where a slice parts lists or integers from each other, NumPy puts the lists' axes first.
    fancy = [at for at, item in enumerate(items) if at in lists or _is_integer(item)]
    if fancy[-1] - fancy[0] >= len(fancy):
        views.append(f"transpose={','.join(map(str, taken))},...")
    return views


def spell_take(axis: int | str, indices: Sequence[int]) -> str:
    if not len(indices):
        return f"slice={spell_axis(axis)}=0:0"
    return f"take={spell_axis(axis)},{','.join(map(_spell, indices))}"


def _indices(given: NDArray[Any], size: int) -> list[int]:
    if given.dtype == bool:
        if len(given) != size:
            raise IndexError(f"{len(given)} booleans do not match an axis of size {size}")
        given = np.flatnonzero(given)
    if given.size and given.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers or booleans, not {given.dtype}")
    listed: list[int] = given.tolist()
    return listed


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _is_integer(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice) or _is_list(item))
