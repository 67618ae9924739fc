"""The parts of tensors that one process saves, checked and copied."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.formats.partitioned.checkpoint import is_storable
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import little_endian
from arrayfs.core.numeric.regions import Region

Slices: TypeAlias = slice | EllipsisType | tuple[slice | EllipsisType, ...]


@dataclass(frozen=True)
class Part:
    """`values` are `whole[index]`, where the whole parameter has `shape`."""

    values: ArrayLike
    shape: Sequence[int]
    index: Slices


class LocalPart(NamedTuple):
    name: str
    shape: tuple[int, ...]
    box: Region
    values: NDArray[Any]


def flatten(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of nested dicts are joined with `/`."""
    if not isinstance(tensors, Mapping):
        raise BadRequest(f"the tensors must be a dict by name, not {type(tensors).__name__}")
    flat: dict[str, Any] = {}
    for key, value in tensors.items():
        if not isinstance(key, str):
            raise BadRequest(f"the name of a tensor must be text, not {brief(key)}")
        leaves = {key: value}
        if isinstance(value, Mapping):
            leaves = {f"{key}/{rest}": leaf for rest, leaf in flatten(value).items()}
        if repeated := flat.keys() & leaves.keys():
            raise BadRequest(f"two tensors have the name {brief(min(repeated))}")
        flat |= leaves
    return flat


def as_numbers(name: str, value: object) -> NDArray[Any]:
    """Little-endian, and not copied if it need not be."""
    try:
        values = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadRequest(f"tensor {brief(name)} is no array: {error}") from error
    if not is_storable(values.dtype.name):
        raise BadRequest(f"tensor {brief(name)} has the dtype {values.dtype}, and must be numeric")
    if values.ndim > limits.RANK:
        raise BadRequest(f"tensor {brief(name)} has more axes than the limit of {limits.RANK}")
    return values.astype(little_endian(values.dtype), copy=False)


def region_of(name: str, shape: Sequence[int], index: Slices) -> Region:
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    del items[at : at + 1]
    if len(items) <= len(shape):
        items[at:at] = [slice(None)] * (len(shape) - len(items))
        slices = [item for item in items if isinstance(item, slice) and item.step in (None, 1)]
        if len(slices) == len(shape):
            picked = [range(size)[item] for size, item in zip(shape, slices, strict=True)]
            return tuple(range(axis.start, axis.start + len(axis)) for axis in picked)
    raise BadRequest(
        f"tensor {brief(name)}: the index {brief(index)} must be slices without steps, for at "
        f"most its {len(shape)} axes"
    )


def snapshot(tensors: Mapping[str, Any]) -> list[LocalPart]:
    """Copies, so that the caller may go on changing its arrays."""
    return [held for name, value in flatten(tensors).items() for held in _copies(name, value)]


def _copies(name: str, value: Any) -> Iterator[LocalPart]:
    parts = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(part, Part) for part in parts):
        values = as_numbers(name, value)
        yield LocalPart(name, values.shape, regions.whole(values.shape), values.copy())
        return
    for part in parts:
        values, shape = as_numbers(name, part.values), tuple(map(operator.index, part.shape))
        if min(shape, default=0) < 0:
            raise BadRequest(f"tensor {brief(name)} has a negative size in its shape")
        box = region_of(name, shape, part.index)
        if values.shape != regions.shape_of(box):
            raise BadRequest(
                f"tensor {brief(name)}: the values have the shape {values.shape}, but the index "
                f"takes {regions.shape_of(box)} of {shape}"
            )
        yield LocalPart(name, shape, box, values.copy())
