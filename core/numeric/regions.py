"""Arithmetic on regions of an array and on chunk grids. Nothing here reads anything."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

Region: TypeAlias = tuple[range, ...]
"""The indices wanted on each axis, counted from 0 whatever the origin. Steps are positive."""
Cell: TypeAlias = tuple[int, ...]
"""The position of a chunk in its grid."""


class Grid(NamedTuple):
    """The cells of one axis: index `i` lies in cell `(i + phase) // size`."""

    size: int
    phase: int = 0

    def cell(self, index: int) -> int:
        return (index + self.phase) // self.size

    def start(self, cell: int) -> int:
        return cell * self.size - self.phase

    def count(self, indices: range) -> int:
        """How many cells `indices` touches."""
        if indices.step >= self.size or not indices:
            return len(indices)
        size, phase = self
        return (indices[-1] + phase) // size - (indices[0] + phase) // size + 1

    def split(self, indices: range) -> Iterator[tuple[int, slice]]:
        """Each cell that `indices` touches, with the positions in `indices` that fall in it."""
        (size, phase), position, length = self, 0, len(indices)
        while position < length:
            cell = (indices[position] + phase) // size
            end = min(length, -((indices.start + phase - (cell + 1) * size) // indices.step))
            yield cell, slice(position, end)
            position = end


def whole(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(map(len, region))


def count(region: Region) -> int:
    return math.prod(map(len, region))


def as_index(region: Region) -> tuple[slice | EllipsisType, ...]:
    """For indexing an ndarray. The ellipsis keeps a 0-d result an array."""
    return (*[slice(axis.start, axis.stop, axis.step) for axis in region], ...)


def select(region: Region, positions: Region) -> Region:
    """The part of `region` at `positions` within it."""
    return tuple(
        axis[part.start : part.stop : part.step]
        for axis, part in zip(region, positions, strict=True)
    )


def tiles(region: Region, grids: Sequence[Grid], target: int, most: int) -> Iterator[Region]:
    """Cut `region` into tiles of whole cells, as positions within it, in C order.

    A tile has about `target` elements if a cell is smaller, and never more than `most`.
    """
    extents = [
        min(len(axis), -(-grid.size // axis.step)) for axis, grid in zip(region, grids, strict=True)
    ]
    sizes = [grid.size for grid in grids]
    for number in reversed(range(len(region))):
        cells = max(1, target // max(1, math.prod(extents)))
        if region[number].step > sizes[number]:
            sizes[number] = region[number].step
        sizes[number] *= cells
        extents[number] = min(len(region[number]), extents[number] * cells)
    for number in range(len(region)):
        if (excess := -(-math.prod(extents) // max(1, most))) > 1:
            extents[number] = max(1, extents[number] // excess)
    cuts = [
        [
            range(start, min(start + extent, part.stop))
            for _, part in Grid(size, grid.phase).split(axis)
            for start in range(part.start, part.stop, extent)
        ]
        for axis, grid, size, extent in zip(region, grids, sizes, extents, strict=True)
    ]
    return itertools.product(*cuts)


def c_order_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Region]:
    """The boxes, at most two an axis, that in turn hold elements `start` to `stop` in C order."""
    if start >= stop:
        return
    if stop - start == math.prod(shape):
        yield whole(shape)
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(index: int, low: int, high: int) -> Iterator[Region]:
        for rest in c_order_boxes(shape[1:], low - index * row, high - index * row):
            yield (range(index, index + 1), *rest)

    if first > last:
        yield from within(last, start, stop)
        return
    yield from within(first - 1, start, first * row)
    if first < last:
        yield (range(first, last), *whole(shape[1:]))
    yield from within(last, last * row, stop)
