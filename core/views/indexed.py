"""Views that only move elements about. Any stack of them folds into one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.arrays.array import Array, Axis, Cost, View
from arrayfs.core.arrays.regions import Grid, Region


class Pick(NamedTuple):
    """An axis of the result: `indices` of the `source` axis, or with no source, a new axis."""

    source: int | None
    indices: range
    origin: int = 0


class Indexed(View):
    def __init__(
        self, base: Array, picks: Sequence[Pick], fixed: Mapping[int, int], axes: Sequence[Axis]
    ) -> None:
        """Use `reindex`, which folds."""
        super().__init__(base, axes, base.dtype)
        self.picks = tuple(picks)
        self.fixed = fixed

    def cost(self, region: Region) -> Cost:
        return self.base.cost(self._base_region(region))

    async def read(self, region: Region, out: NDArray[Any]) -> None:
        # Turn `out` the way the base lies, so that it reads straight into place.
        turned = out[
            (
                *(
                    0 if source is None else _direction(indices)
                    for source, indices, _ in self.picks
                ),
                ...,
            )
        ]
        sources = [pick.source for pick in self.picks if pick.source is not None]
        turned = np.expand_dims(turned.transpose(np.argsort(sources)), sorted(self.fixed))
        await self.base.read(self._base_region(region), turned)

    def _base_region(self, region: Region) -> Region:
        found = {axis: range(index, index + 1) for axis, index in self.fixed.items()}
        for (source, indices, _), wanted in zip(self.picks, region, strict=True):
            if source is not None:
                found[source] = _tidy(_compose(indices, wanted)[_direction(indices)])
        return tuple(found[axis] for axis in range(len(found)))


def reindex(array: Array, picks: Sequence[Pick], fixed: Mapping[int, int]) -> Array:
    """`picks` as the axes of a new array. Each other axis of `array` has a `fixed` index."""
    axes = [_picked_axis(array, pick) for pick in picks]
    if not isinstance(array, Indexed):
        return Indexed(array, picks, fixed, axes)
    folded_fixed = dict(array.fixed)
    for axis, index in fixed.items():
        source, indices, _ = array.picks[axis]
        if source is not None:
            folded_fixed[source] = indices[index]
    folded = []
    for pick in picks:
        if pick.source is not None:
            source, indices, _ = array.picks[pick.source]
            pick = Pick(source, _compose(indices, pick.indices), pick.origin)
        folded.append(pick)
    return Indexed(array.base, folded, folded_fixed, axes)


def _picked_axis(array: Array, pick: Pick) -> Axis:
    indices = _tidy(pick.indices)
    if pick.source is None:
        return Axis(len(indices), Grid(1), pick.origin)
    axis, stride = array.axes[pick.source], abs(indices.step)
    within = (indices.start + axis.grid.phase) % axis.grid.size
    to_boundary = axis.grid.size - within if indices.step > 0 else within + 1
    size = -(-axis.grid.size // stride)
    return dataclasses.replace(
        axis,
        size=len(indices),
        grid=Grid(size, (-to_boundary // stride) % size),
        origin=pick.origin,
        spacing=axis.spacing and axis.spacing * stride,
    )


def _compose(indices: range, positions: range) -> range:
    start, step = indices.start + positions.start * indices.step, indices.step * positions.step
    return _tidy(range(start, start + len(positions) * step, step))


def _tidy(indices: range) -> range:
    """A step means nothing without two indices, and could be any size."""
    return indices if len(indices) > 1 else range(indices.start, indices.start + len(indices))


def _direction(indices: range) -> slice:
    return slice(None, None, -1 if indices.step < 0 else 1)
