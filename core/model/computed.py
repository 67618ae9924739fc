"""Arrays whose chunks a Python function makes on demand. Only Python code can supply one."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge
from arrayfs.core.base.limits import KiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.source import unique_id
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import cell_region
from arrayfs.core.numeric.dtypes import little_endian, plain_dtype
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.buffers import allocate_array
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine

_CONCURRENT_CHUNKS = 64
_LEAST_WORK = 64 * KiB  # Keeps a user's function off the event loop, however small a chunk.


class _ByChunk(Array):
    """A chunk is a cell of the grid, clipped to the array. It is made whole, and cached."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        format: str,
        axes: Sequence[Axis],
        dtype: DTypeLike,
        attributes: Mapping[str, Any],
    ) -> None:
        super().__init__(engine, name, format, axes, little_endian(plain_dtype(dtype)), attributes)
        extents = [min(axis.grid.size, axis.size) for axis in axes]
        self._chunk_bytes = math.prod(extents) * self.dtype.itemsize
        if self._chunk_bytes > limits.CHUNK_BYTES:
            raise TooLarge(
                f"{name}: a chunk of {human_size(self._chunk_bytes)} is over the limit of "
                f"{human_size(limits.CHUNK_BYTES)}"
            )
        self._id = unique_id(name)

    @abstractmethod
    async def _make(self, box: Region, context: ReadContext) -> NDArray[Any]: ...

    def cost(self, region: Region) -> Cost:
        chunks = math.prod(map(Grid.count, self.grids, region))
        return Cost(chunks, chunks * self._chunk_bytes)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        async def read(cuts: tuple[tuple[int, slice], ...]) -> None:
            box = cell_region(self.shape, self.grids, [cell for cell, _ in cuts])
            positions = tuple(range(at.start, at.stop) for _, at in cuts)
            target = out[regions.as_index(positions)]
            async with self.engine.reserve_scratch(self._chunk_bytes, self.depth - 1, context):
                make = partial(self._make, box, context)
                chunk = await self.engine.cached(
                    ("computed", *self._id, box), make, lambda c: c.nbytes
                )
                copy = partial(
                    np.copyto, target, _part(chunk, box, regions.select(region, positions))
                )
                await self.engine.compute(copy, target.nbytes // 8, context)

        cuts = [list(grid.split(axis)) for grid, axis in zip(self.grids, region, strict=True)]
        await for_each(read, itertools.product(*cuts), _CONCURRENT_CHUNKS)

    async def _call(
        self, call: Callable[[], ArrayLike], box: Region, given: Region, context: ReadContext
    ) -> NDArray[Any]:
        """`call` returns the values of `given`. This returns a copy of its part `box`."""

        def checked() -> NDArray[Any]:
            where = ",".join(f"{axis.start}:{axis.stop}" for axis in given)
            try:
                values = np.asarray(call())
                if values.shape != regions.shape_of(given):
                    raise ValueError(f"it gave the shape {values.shape}")
                return _part(values, given, box).astype(self.dtype)
            except (Exception, SystemExit) as error:
                raise Damaged(f"{self.name}: computing [{where}] failed: {error!r}") from error

        return await self.engine.compute(checked, max(_LEAST_WORK, self._chunk_bytes), context)


class Computed(_ByChunk):
    """`function` is given one slice for each axis, and gives those elements."""

    depth = 1

    def __init__(
        self,
        engine: Engine,
        name: str,
        axes: Sequence[Axis],
        dtype: DTypeLike,
        function: Callable[[tuple[slice, ...]], ArrayLike],
    ) -> None:
        super().__init__(engine, name, "computed", axes, dtype, {})
        self._function = function

    async def _make(self, box: Region, context: ReadContext) -> NDArray[Any]:
        index = tuple(slice(axis.start, axis.stop) for axis in box)
        return await self._call(partial(self._function, index), box, box, context)


class _Mapped(_ByChunk):
    def __init__(
        self,
        base: Array,
        function: Callable[[NDArray[Any]], ArrayLike],
        dtype: DTypeLike,
        halo: Sequence[int],
    ) -> None:
        super().__init__(base.engine, base.name, base.format, base.axes, dtype, base.attributes)
        self.depth = base.depth + 2  # A read holds the input, and the chunk that is made of it.
        self._base, self._function, self._halo = base, function, halo
        extents = [min(a.size, a.grid.size + 2 * n) for a, n in zip(self.axes, halo, strict=True)]
        if (size := math.prod(extents) * base.dtype.itemsize) > limits.HALO_BYTES and any(halo):
            raise TooLarge(
                f"{base.name}: a chunk with its halo has {human_size(size)}, over the limit of "
                f"{human_size(limits.HALO_BYTES)}"
            )

    @property
    def drops_context(self) -> bool:
        return self._base.drops_context

    def cost(self, region: Region) -> Cost:
        cell = [g.cell(r[len(r) // 2]) for g, r in zip(self.grids, region, strict=True)]
        middle = cell_region(self.shape, self.grids, cell)
        each, chunks = self._base.cost(self._with_halo(middle)), super().cost(region).chunks
        return Cost(each.chunks * chunks, max(each.decoded, self._chunk_bytes) * chunks)

    async def _make(self, box: Region, context: ReadContext) -> NDArray[Any]:
        given, base = self._with_halo(box), self._base
        size = regions.count(given) * base.dtype.itemsize
        async with self.engine.reserve_scratch(size, base.depth, context):
            values = allocate_array(regions.shape_of(given), base.dtype)
            await base.read_with(given, values, context)
            return await self._call(partial(self._function, values), box, given, context)

    def _with_halo(self, box: Region) -> Region:
        return tuple(
            range(max(0, axis.start - halo), min(size, axis.stop + halo))
            for axis, halo, size in zip(box, self._halo, self.shape, strict=True)
        )


def map_chunks(
    array: Array,
    function: Callable[[NDArray[Any]], ArrayLike],
    *,
    dtype: DTypeLike | None = None,
    halo: int | Sequence[int] = 0,
) -> Array:
    """`array` with `function` applied to each chunk, whose shape it must keep.

    It also gets `halo` more elements on each side, as far as the array goes, and what it makes of
    those is dropped. It runs in several threads at once.
    """
    halos = [halo] * len(array.shape) if isinstance(halo, int) else list(halo)
    if len(halos) != len(array.shape) or any(each < 0 for each in halos):
        raise BadRequest(f"the halo must be at least 0 for each of {len(array.shape)} axes")
    return _Mapped(array, function, array.dtype if dtype is None else dtype, halos)


def _part(values: NDArray[Any], box: Region, wanted: Region) -> NDArray[Any]:
    """`wanted` of `values`, which hold `box`."""
    inside = tuple(
        range(axis.start - whole.start, axis.stop - whole.start, axis.step)
        for axis, whole in zip(wanted, box, strict=True)
    )
    return values[regions.as_index(inside)]
