"""Views that change each element on its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numpy.typing import NDArray

from arrayfs.core.base.errors import naming
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, View
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.buffers import allocate_array
from arrayfs.core.runtime.context import ReadContext

TILE_BYTES = 4 * MiB
CONCURRENT_TILES = 64
STEP_ELEMENTS = 256 * KiB  # Keeps a function's temporaries small, and in the processor's cache.


async def read_tile(
    base: Array,
    context: ReadContext,
    region: Region,
    use: Callable[[NDArray[Any]], None],
    written: int = 0,
) -> None:
    """`use` the values of `region`, read-only, in a thread that writes so many bytes."""
    size = regions.count(region) * base.dtype.itemsize
    async with base.engine.reserve_scratch(size, base.depth, context):
        values = allocate_array(regions.shape_of(region), base.dtype)
        await base.read_with(region, values, context)
        await base.engine.compute(
            lambda: use(values), min(max(size, written), 4 * TILE_BYTES), context
        )


def largest_tile_bytes(array: Array) -> int:
    """A tile that cuts a chunk has it decoded again, so only a huge chunk is cut."""
    return max(TILE_BYTES, array.engine.budget // 4)


def tiles_of(array: Array, region: Region) -> Iterator[Region]:
    """The positions in `region` of the tiles in which it is best read."""
    width = array.dtype.itemsize
    most = largest_tile_bytes(array) // width
    return regions.tiles(region, array.grids, TILE_BYTES // width, most)


class Elementwise(View):
    """`convert(values, out)` fills `out`, of the same shape, and runs in threads."""

    def __init__(
        self,
        base: Array,
        dtype: DType,
        convert: Callable[[NDArray[Any], NDArray[Any]], None],
        *,
        in_steps: bool = True,
    ) -> None:
        """A `convert` that makes no temporaries need not be called `in_steps`."""
        super().__init__(base, base.axes, dtype)
        self.depth = base.depth + 1
        self._convert = convert
        self._in_steps = in_steps

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        async def read(tile: Region) -> None:
            part = regions.select(region, tile)
            await read_tile(self.base, context, part, partial(convert, out[regions.as_index(tile)]))

        def convert(target: NDArray[Any], values: NDArray[Any]) -> None:
            if not self._in_steps:
                self._convert(values, target)
                return
            grids = [Grid(1)] * values.ndim
            with naming(self.name):
                for step in regions.tiles(
                    regions.whole(values.shape), grids, STEP_ELEMENTS, STEP_ELEMENTS
                ):
                    self._convert(values[regions.as_index(step)], target[regions.as_index(step)])

        await for_each(read, tiles_of(self.base, region), CONCURRENT_TILES)
