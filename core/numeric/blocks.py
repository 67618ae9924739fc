"""Cutting an array into blocks of whole cells, each the work of one task."""

import itertools
import math
from collections.abc import Iterator, Sequence

from arrayfs.core.numeric.regions import Grid, Region

_WORTHWHILE = 1.04  # A larger block must save this much reading.
_MOST_CELLS = 1024


def block_grid(
    shape: Sequence[int], cells: Sequence[Grid], least: int, most: int, other: Sequence[Grid] = ()
) -> tuple[Grid, ...]:
    """Blocks of whole `cells`, of about `least` elements, and larger up to `most` where they then
    cut through fewer cells of the `other` grid. One cell is a block however large it is.
    """
    sizes = [cell.size for cell in cells]

    def elements(axis: int, size: int) -> int:
        return math.prod(map(min, [*sizes[:axis], size, *sizes[axis + 1 :]], shape))

    def rereading(axis: int, size: int) -> float:
        """How many blocks touch a cell of `other` along that axis, on average."""
        theirs, phase = other[axis], cells[axis].phase
        common = math.gcd(size, theirs.size)
        shared = common if (theirs.phase - phase) % common == 0 else 0
        blocks = Grid(size, phase).count(range(shape[axis]))
        cuts = (blocks - 1) * (1 - shared / theirs.size)
        return 1 + cuts / max(1, theirs.count(range(shape[axis])))

    def growths() -> Iterator[tuple[float, int, int]]:
        for axis, theirs in enumerate(other):
            now, unit = sizes[axis], cells[axis].size
            covering = -(-(shape[axis] + cells[axis].phase) // unit) * unit
            for size in (2 * now, math.lcm(now, theirs.size), covering):
                saving = rereading(axis, now) / rereading(axis, size)
                if saving >= _WORTHWHILE and now < size and elements(axis, size) <= most:
                    yield math.log(saving) / math.log(size / now), axis, size

    if not all(shape):
        return tuple(cells)
    while best := max(growths(), default=None):
        sizes[best[1]] = best[2]
    for axis in reversed(range(len(shape))):
        count = math.prod(
            -(-min(n, s) // c.size) for n, s, c in zip(sizes, shape, cells, strict=True)
        )
        factor = min(least // elements(axis, sizes[axis]), _MOST_CELLS // count)
        sizes[axis] *= max(1, min(factor, -(-(shape[axis] + cells[axis].phase) // sizes[axis])))
    return tuple(Grid(size, cell.phase) for size, cell in zip(sizes, cells, strict=True))


def cuts(size: int, grid: Grid) -> list[range]:
    return [range(part.start, part.stop) for _, part in grid.split(range(size))]


def blocks(shape: Sequence[int], grids: Sequence[Grid]) -> Iterator[Region]:
    return itertools.product(*map(cuts, shape, grids))


def cell_region(shape: Sequence[int], grids: Sequence[Grid], cell: Sequence[int]) -> Region:
    return tuple(
        range(max(0, grid.start(index)), min(size, grid.start(index + 1)))
        for size, grid, index in zip(shape, grids, cell, strict=True)
    )


def cells_in(region: Region, grids: Sequence[Grid]) -> Iterator[tuple[int, ...]]:
    """`region` is not empty."""
    pairs = zip(region, grids, strict=True)
    return itertools.product(*(range(g.cell(axis[0]), g.cell(axis[-1]) + 1) for axis, g in pairs))


def relative(part: Region, whole: Region) -> Region:
    return tuple(
        range(axis.start - outer.start, axis.stop - outer.start)
        for axis, outer in zip(part, whole, strict=True)
    )


def as_slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)
