"""Single points of an array, as NumPy picks them with several lists of indices or a mask."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, Axis, Cost, View
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.attributes import regridded, without
from arrayfs.core.views.elementwise import (
    CONCURRENT_TILES,
    TILE_BYTES,
    largest_tile_bytes,
    read_tile,
)
from arrayfs.core.views.scattered import Indices


class Cluster(NamedTuple):
    """The points that lie in one cell of a grid."""

    box: Region
    offsets: tuple[NDArray[Any], ...]
    """The indices of the points within the box, as an array for each axis."""
    positions: tuple[NDArray[Any], ...]
    """The indices of the points among those that were asked for."""


class Points(View):
    """`base[tuple(coordinates)]`: the points' own axes, then the base's other axes."""

    def __init__(self, base: Array, coordinates: NDArray[np.int64]) -> None:
        """`coordinates[n]` holds indices, within bounds, of the base's axis `n`."""
        own = [Axis(size, Grid(max(1, size))) for size in coordinates.shape[1:]]
        super().__init__(base, [*own, *base.axes[len(coordinates) :]], base.dtype)
        self.depth = base.depth + 1
        self.attributes = without(regridded(base.attributes), ["omero"])
        self.rank = len(own)
        self._coordinates = coordinates

    def clusters(self, wanted: Sequence[Indices], grids: Sequence[Grid]) -> Iterator[Cluster]:
        """The points that are `wanted` on their own axes, by their cell in the base's `grids`."""
        shape = [len(indices) for indices in wanted]
        index: Any = (slice(None), *np.ix_(*wanted))
        points = self._coordinates[index].reshape(-1, math.prod(shape))
        cells = np.array([(row + g.phase) // g.size for row, g in zip(points, grids, strict=False)])
        order = np.lexsort(cells[::-1])
        starts = np.flatnonzero(np.diff(cells[:, order]).any(axis=0)) + 1
        for members in np.split(order, starts):
            found = points[:, members]
            low, high = found.min(axis=1), found.max(axis=1) + 1
            box = tuple(map(range, low.tolist(), high.tolist()))
            yield Cluster(box, tuple(found - low[:, None]), np.unravel_index(members, shape))

    def cost(self, region: Region) -> Cost:
        clusters = self.clusters(region[: self.rank], self.base.grids)
        return Cost.total(self.base.cost(each.box + region[self.rank :]) for each in clusters)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        rest, count = region[self.rank :], len(self._coordinates)

        def jobs() -> Iterator[tuple[Cluster, Region]]:
            for cluster in self.clusters(region[: self.rank], self.base.grids):
                corner = tuple(axis[:1] for axis in cluster.box)
                for tile in _tiles(self.base, corner + rest, regions.count(cluster.box)):
                    yield cluster, tile[count:]

        async def read(job: tuple[Cluster, Region]) -> None:
            cluster, tile = job

            def pick(values: NDArray[Any]) -> None:
                index: Any = (*cluster.positions, *regions.as_index(tile))
                out[index] = values[cluster.offsets]

            await read_tile(self.base, context, cluster.box + regions.select(rest, tile), pick)

        await for_each(read, jobs(), CONCURRENT_TILES)


def _tiles(base: Array, region: Region, times: int) -> Iterator[Region]:
    """Cut `region` into tiles, for a reader who takes each element so many `times`."""
    width = base.dtype.itemsize * times
    return regions.tiles(region, base.grids, TILE_BYTES // width, largest_tile_bytes(base) // width)
