"""Cutting a region into one task for each chunk. The work in Python is for each axis only."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.io.plan import FIELDS
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.regions import Grid, Region


def plan_tasks(
    region: Region, shape: Sequence[int], chunk_shape: Sequence[int], grids: Sequence[Grid]
) -> NDArray[np.int64]:
    """The `tasks` of a `Batch`, in C order. `grids` may cut each chunk further."""
    return _table(list(map(_cut_axis, region, shape, chunk_shape, grids)))


def plan_uneven_tasks(
    region: Region, shape: Sequence[int], edges: Sequence[Edges]
) -> NDArray[np.int64]:
    """As `plan_tasks`, for chunks of unequal sizes."""
    return _table(list(map(_cut_uneven_axis, region, shape, edges)))


def _cut_uneven_axis(indices: range, length: int, edges: Edges) -> list[tuple[int, ...]]:
    cut: list[tuple[int, ...]] = []
    for cell, at in edges.split(indices):
        span = edges.span(cell)
        start, stop = indices[at.start] - span.start, indices[at.stop - 1] - span.start + 1
        cut.append((cell, start, stop, at.start, at.stop, min(span.stop, length) - span.start))
    return cut


def _table(cuts: Sequence[Sequence[tuple[int, ...]]]) -> NDArray[np.int64]:
    counts, rank = list(map(len, cuts)), len(cuts)
    table = np.empty((*counts, len(FIELDS), rank), np.int64)
    for axis, cut in enumerate(cuts):
        table[..., axis] = np.array(cut, np.int64).reshape(
            -1, *[1] * (rank - 1 - axis), len(FIELDS)
        )
    return table.reshape(math.prod(counts), len(FIELDS), rank)


def _cut_axis(indices: range, length: int, size: int, grid: Grid) -> list[tuple[int, ...]]:
    cut: list[tuple[int, ...]] = []
    for cell, at in Grid(size).split(indices):
        first, extent = cell * size, min(size, length - cell * size)
        inside = range(indices[at.start] - first, indices[at.stop - 1] - first + 1, indices.step)
        parts = [(0, slice(0, len(inside)))] if grid.size == size else grid.split(inside)
        for _, part in parts:
            start, stop = inside[part.start], inside[part.stop - 1] + 1
            cut.append((cell, start, stop, at.start + part.start, at.start + part.stop, extent))
    return cut
