"""Views that only move elements about. Any stack of them folds into one."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from arrayfs.core.model.array import Array, Axis, Conversion, Cost, View
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.attributes import channel_axis, regridded, with_channels
from arrayfs.core.views.scattered import Indices, read_scattered, scattered_cost


class Pick(NamedTuple):
    """An axis of the result: `indices` of the `source` axis.

    With no source it is a new axis, of that length and `label`, along which all else repeats.
    """

    source: int | None
    indices: Indices
    origin: int = 0
    label: str = ""


class Indexed(View):
    def __init__(
        self, base: Array, picks: Sequence[Pick], fixed: Mapping[int, int], axes: Sequence[Axis]
    ) -> None:
        """Use `reindex`, which folds."""
        super().__init__(base, axes, base.dtype)
        self.picks = tuple(picks)
        self.fixed = fixed
        self._new = [number for number, pick in enumerate(picks) if pick.source is None]
        kept = {pick.source: number for number, pick in enumerate(picks) if pick.source is not None}
        self._kept = [kept[source] for source in sorted(kept)]
        listed = any(isinstance(picks[number].indices, tuple) for number in self._kept)
        if listed or any(self.shape[number] > 1 for number in self._new):
            self.depth = base.depth + 1
        if base.attributes and [p[:2] for p in picks] != [p[:2] for p in whole_axes(base)]:
            self.attributes = with_channels(regridded(base.attributes), self._channels())

    def _channels(self) -> Indices | None:
        if (axis := channel_axis([axis.label for axis in self.base.axes])) is None:
            return None
        if axis in self.fixed:
            return (self.fixed[axis],)
        return next(pick.indices for pick in self.picks if pick.source == axis)

    def cost(self, region: Region) -> Cost:
        return scattered_cost(self.base, self._wanted(region))

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        # Turn `out` the way the base lies, behind one axis for each that repeats.
        flips = [
            0 if source is None and len(wanted) == 1 else _direction(compose(indices, wanted))
            for (source, indices, *_), wanted in zip(self.picks, region, strict=True)
        ]
        order = self._new + self._kept
        turned = out.transpose(order)[(*(flips[number] for number in order), ...)]
        repeats = turned.ndim - len(self._kept)
        index: list[slice | None] = [slice(None)] * turned.ndim
        for axis in sorted(self.fixed):
            index.insert(repeats + axis, None)
        await read_scattered(self.base, self._wanted(region), turned[(*index, ...)], context)

    async def read_converted(
        self, region: Region, out: NDArray[Any], context: ReadContext, conversion: Conversion
    ) -> bool:
        """Only for a box of the base whose axes keep their order."""
        wanted = [compose(pick.indices, at) for pick, at in zip(self.picks, region, strict=True)]
        is_box = all(isinstance(axis, range) and axis.step == 1 for axis in wanted)
        if not is_box or self._new or self._kept != sorted(self._kept):
            return False
        box: list[Any] = wanted
        index: list[slice | None] = [slice(None)] * out.ndim
        for axis, at in sorted(self.fixed.items()):
            box.insert(axis, range(at, at + 1))
            index.insert(axis, None)
            conversion = conversion.with_axis(axis)
        return await self.base.read_converted(tuple(box), out[(*index, ...)], context, conversion)

    def _wanted(self, region: Region) -> list[Indices]:
        """The indices on each axis of the base. Ranges ascend."""
        found: dict[int, Indices] = {axis: range(at, at + 1) for axis, at in self.fixed.items()}
        for pick, wanted in zip(self.picks, region, strict=True):
            if pick.source is not None:
                indices = compose(pick.indices, wanted)
                found[pick.source] = _tidy(indices[_direction(indices)])
        return [found[axis] for axis in range(len(found))]


def whole_axes(array: Array) -> list[Pick]:
    """The picks that change nothing."""
    return [Pick(number, range(axis.size), axis.origin) for number, axis in enumerate(array.axes)]


def reindex(array: Array, picks: Sequence[Pick], fixed: Mapping[int, int]) -> Array:
    """`picks` as the axes of a new array. Each other axis of `array` has a `fixed` index."""
    picks = [pick._replace(indices=_tidy(pick.indices)) for pick in picks]
    axes = [_picked_axis(array, pick) for pick in picks]
    if not isinstance(array, Indexed):
        return Indexed(array, picks, fixed, axes)
    folded_fixed = dict(array.fixed)
    for axis, index in fixed.items():
        if (inner := array.picks[axis]).source is not None:
            folded_fixed[inner.source] = inner.indices[index]
    folded = []
    for number, pick in enumerate(picks):
        if pick.source is not None:
            inner = array.picks[pick.source]
            pick = pick._replace(source=inner.source, indices=compose(inner.indices, pick.indices))
        if pick.source is not None:
            grid = picked_grid(array.base.grids[pick.source], pick.indices)
            axes[number] = dataclasses.replace(axes[number], grid=grid)
        folded.append(pick)
    return Indexed(array.base, folded, folded_fixed, axes)


def _picked_axis(array: Array, pick: Pick) -> Axis:
    if pick.source is None:
        return Axis(len(pick.indices), Grid(1), pick.origin, pick.label)
    axis, indices = array.axes[pick.source], pick.indices
    evenly = isinstance(indices, range) and axis.spacing and axis.spacing * abs(indices.step)
    ascends = isinstance(indices, range) and indices.step > 0 and len(indices)
    return dataclasses.replace(
        axis,
        translation=axis.position_of(indices[0]) if ascends else None,
        size=len(indices),
        grid=picked_grid(axis.grid, indices),
        origin=pick.origin,
        spacing=evenly or None,
        unit=axis.unit if isinstance(indices, range) else "",
    )


def picked_grid(grid: Grid, indices: Indices) -> Grid:
    if isinstance(indices, tuple):  # If any share a chunk, all are best read together.
        return Grid(1 if len(set(map(grid.cell, indices))) == len(indices) else len(indices))
    stride = abs(indices.step)
    within = (indices.start + grid.phase) % grid.size
    to_boundary = grid.size - within if indices.step > 0 else within + 1
    size = -(-grid.size // stride)
    return Grid(size, (-to_boundary // stride) % size)


def compose(indices: Indices, positions: Indices) -> Indices:
    if isinstance(indices, tuple) or isinstance(positions, tuple):
        return _tidy(tuple(indices[position] for position in positions))
    start, step = indices.start + positions.start * indices.step, indices.step * positions.step
    return _tidy(range(start, start + len(positions) * step, step))


def _tidy(indices: Indices) -> Indices:
    """A range if it can be one. A step means nothing without two indices, and could be any size."""
    if len(indices) < 2:
        return range(indices[0], indices[0] + 1) if indices else range(0)
    if isinstance(indices, tuple):
        step = indices[1] - indices[0]
        if step and all(after - before == step for before, after in itertools.pairwise(indices)):
            return range(indices[0], indices[-1] + step, step)
    return indices


def _direction(indices: Indices) -> slice:
    return slice(None, None, -1 if isinstance(indices, range) and indices.step < 0 else 1)
