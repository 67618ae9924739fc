"""A read of a chunked array, cut into what it needs of each chunk."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.numeric.placing import place
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.stores.backend import ObjectInfo

Cell: TypeAlias = tuple[int, ...]


class Location(NamedTuple):
    """Where a chunk is stored: a whole object, or a `part` of the `pinned` version of one."""

    name: str
    part: range | None = None
    pinned: ObjectInfo | None = None


@dataclass(slots=True)
class Need:
    """What one read wants of one chunk."""

    cell: Cell
    inside: Region
    out: NDArray[Any]
    is_partial: bool
    """Whether more of the chunk than `inside` lies within the array."""
    use: Callable[[NDArray[Any]], None] | None = None
    """Takes the values instead of `out`, which then only has their shape and type."""
    location: Location = Location("")  # noqa: RUF009 - it is immutable
    ranged: range | None = None
    """The bytes to fetch of an uncompressed chunk, if not all."""
    keep: bool = False
    """Whether to cache the decoded chunk."""
    asked: float = 0
    """When a chunk to be kept was first looked for, on trio's clock."""

    @property
    def stored_part(self) -> range | None:
        """The bytes to fetch of the object; None for all."""
        part, ranged = self.location.part, self.ranged
        if part is None or ranged is None:
            return ranged or part
        return part[ranged.start : ranged.stop]

    @property
    def stored_range(self) -> range:
        return self.stored_part or range(0)

    def give(self, values: NDArray[Any]) -> None:
        if not self.use:
            place(self.out, values)
        elif values.shape == self.out.shape:
            self.use(values.astype(self.out.dtype, copy=False))
        else:
            self.use(np.broadcast_to(values, self.out.shape))


def needs_of(
    region: Region,
    shape: Sequence[int],
    chunk_shape: Sequence[int],
    grids: Sequence[Grid],
    out: NDArray[Any],
    use: Callable[[NDArray[Any]], None] | None,
) -> list[Need]:
    """One for each cell of `grids`, which may cut a chunk into several."""
    cuts = []
    for indices, length, size, grid in zip(region, shape, chunk_shape, grids, strict=True):
        cut = []
        for cell, at in Grid(size).split(indices):
            first = indices[at.start] - cell * size
            inside = range(first, first + (at.stop - at.start) * indices.step, indices.step)
            extent = min(size, length - cell * size)
            if grid.size == size:
                cut.append((cell, inside, at, len(inside) < extent))
                continue
            for _, sub in grid.split(inside):
                part = slice(at.start + sub.start, at.start + sub.stop)
                cut.append((cell, inside[sub], part, len(inside[sub]) < extent))
        cuts.append(cut)
    needs = []
    for picks in itertools.product(*cuts):
        cells, insides, places, partial = zip(*picks, strict=True) if picks else ((), (), (), ())
        needs.append(Need(cells, insides, out[(*places, ...)], any(partial), use))
    return needs
