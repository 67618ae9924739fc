"""Reading listed indices of an array, and repeating what is read. Each chunk is visited once."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, Cost
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.elementwise import CONCURRENT_TILES, read_tile, tiles_of

Indices: TypeAlias = range | tuple[int, ...]
"""A tuple may be in any order, and may repeat."""


def scattered_cost(base: Array, wanted: Sequence[Indices]) -> Cost:
    covers = list(map(_covers, wanted, base.grids))
    chunks, decoded = base.cost(tuple(max(cover, key=len) for cover in covers))
    repeats = math.prod(map(len, covers))
    return Cost(chunks * repeats, decoded * repeats)


async def read_scattered(
    base: Array, wanted: Sequence[Indices], out: NDArray[Any], context: ReadContext
) -> None:
    """Fill `out` with the `wanted` indices of each axis. It may have more axes, in front."""
    ranges = tuple(indices for indices in wanted if isinstance(indices, range))
    if len(ranges) == out.ndim:
        await base.read_with(ranges, out, context)
        return
    listed = [axis for axis, indices in enumerate(wanted) if isinstance(indices, tuple)]
    others = [axis for axis in range(len(wanted)) if axis not in listed]
    repeats = out.ndim - len(wanted)
    # NumPy keeps axes that are indexed by lists in place only if they are neighbours.
    target = np.moveaxis(out, [repeats + axis for axis in listed], range(len(listed)))
    ordered = {axis: sorted((at, n) for n, at in enumerate(wanted[axis])) for axis in listed}

    def tiles() -> Iterator[tuple[Region, Region]]:
        for cover in itertools.product(*map(_covers, wanted, base.grids)):
            for tile in tiles_of(base, cover):
                yield regions.select(cover, tile), tile

    async def read(job: tuple[Region, Region]) -> None:
        part, tile = job
        found = [_within(ordered[axis], part[axis]) for axis in listed]
        if all(positions for positions, _ in found):
            into = target[(..., *regions.as_index(tuple(tile[axis] for axis in others))[:-1])]
            await read_tile(base, context, part, partial(place, into, found), into.nbytes)

    def place(
        into: NDArray[Any], found: Sequence[tuple[list[int], list[int]]], values: NDArray[Any]
    ) -> None:
        values = values.transpose(listed + others)
        values = values[(*[slice(None)] * len(listed), *[None] * repeats, ...)]
        positions: Any = (*np.ix_(*(positions for positions, _ in found)), ...)
        offsets: Any = (*np.ix_(*(offsets for _, offsets in found)), ...)
        into[positions] = values[offsets]

    await for_each(read, tiles(), CONCURRENT_TILES)


def _covers(indices: Indices, grid: Grid) -> list[range]:
    """Ranges that together hold `indices`, and touch no other cell."""
    if isinstance(indices, range):
        return [indices]
    covers = []
    for _, group in itertools.groupby(sorted(indices), grid.cell):
        first, *rest = group
        step = math.gcd(*(index - first for index in rest)) or 1
        covers.append(range(first, max(rest, default=first) + 1, step))
    return covers


def _within(ordered: Sequence[tuple[int, int]], part: range) -> tuple[list[int], list[int]]:
    """Of sorted (index, position) pairs, the positions that `part` serves, and from where in it."""
    first, last = (bisect.bisect(ordered, (index,)) for index in (part[0], part[-1] + 1))
    inside = ordered[first:last]
    return [position for _, position in inside], [part.index(index) for index, _ in inside]
