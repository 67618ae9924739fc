"""Zarr v3 arrays whose chunks, or shards, have unequal sizes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.formats.zarr.array import ZarrArray, ZarrMetadata
from arrayfs.core.formats.zarr.sharding import ShardCodec, read_by_range
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import CELL, Batch
from arrayfs.core.model.array import Cost
from arrayfs.core.model.planner import group_rows, plan_uneven_tasks
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.regions import Cell, Region
from arrayfs.core.runtime.context import ReadContext


def make_array(folder: Folder, metadata: ZarrMetadata) -> ZarrArray:
    """The array of the right class for its grid, for chunks that anyone may have written."""
    if metadata.uneven is None:
        return ZarrArray(folder, metadata, trust_keys=False)
    return (UnevenShards if read_by_range(metadata.codec) else UnevenChunks)(folder, metadata)


class _Uneven(ZarrArray):
    def __init__(self, folder: Folder, metadata: ZarrMetadata) -> None:
        super().__init__(folder, metadata, trust_keys=False)
        assert metadata.uneven
        self._edges, self._codec_for = metadata.uneven

    def _by_axis(
        self, method: Callable[[Edges, Any], Any], table: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """What a method of each axis's `Edges` makes of its column in `table`."""
        return np.array(list(map(method, self._edges, table.T))).T

    async def describe(self) -> dict[str, Any]:
        runs = [list(map(list, edges.runs)) for edges in self._edges]
        return await super().describe() | {"chunk_runs": runs}


class UnevenChunks(_Uneven):
    """Its `chunk_shape` is the largest size on each axis, which only guides how reads are cut."""

    has_even_grid = False

    def extent(self, cell: Cell) -> tuple[int, ...]:
        return tuple(
            min(int(edges.size(at)), length - int(edges.start(at)))
            for edges, at, length in zip(self._edges, cell, self.shape, strict=True)
        )

    def cost(self, region: Region) -> Cost:
        if not all(region):
            return Cost()
        counts, lengths = [], []
        for edges, indices in zip(self._edges, region, strict=True):
            first, last = edges.cell([indices[0], indices[-1]]).tolist()
            counts.append(min(len(indices), last - first + 1))
            covered = int(edges.start(last) - edges.start(first)) + int(edges.size(last))
            lengths.append(min(covered, counts[-1] * edges.largest))
        return Cost(math.prod(counts), math.prod(lengths) * self.dtype.itemsize)

    async def plan(self, region: Region, context: ReadContext) -> Batch:
        tasks = plan_uneven_tasks(region, self.shape, self._edges)
        shapes = group_rows(self._by_axis(Edges.size, tasks[:, CELL]))
        codec_numbers = np.empty(len(tasks), np.int64)
        for number, (_, rows) in enumerate(shapes):
            codec_numbers[rows] = number
        return Batch(
            self.storage.id,
            tasks,
            tuple(axis.step for axis in region),
            self.metadata.keys,
            [self._codec_for(shape) for shape, _ in shapes],
            self.chunk_bytes,
            self.stored_limit,
            self.fill,
            self.dtype,
            codec_numbers=codec_numbers,
        )


class UnevenShards(_Uneven):
    """The inner chunks are regular, since their shape divides that of every shard."""

    def place_in_shards(
        self, cells: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        positions = self._by_axis(Edges.cell, cells * self.chunk_shape)
        return positions, cells - self._by_axis(Edges.start, positions) // self.chunk_shape

    def shard_at(self, position: Cell) -> ShardCodec:
        shard = self._codec_for(tuple(map(int, map(Edges.size, self._edges, position))))
        assert isinstance(shard, ShardCodec)
        return shard
