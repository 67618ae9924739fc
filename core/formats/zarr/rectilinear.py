"""Zarr v3 arrays whose chunks, or shards, have unequal sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.formats.zarr.array import ShardRead, ZarrArray, ZarrMetadata
from arrayfs.core.formats.zarr.sharding import ShardCodec
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import CELL, Batch, Location, LocationTable
from arrayfs.core.model.array import Cost
from arrayfs.core.model.planner import plan_uneven_tasks
from arrayfs.core.numeric.regions import Cell, Region
from arrayfs.core.runtime.context import ReadContext


def make_array(folder: Folder, metadata: ZarrMetadata) -> ZarrArray:
    """The array of the right class for its grid, for chunks that anyone may have written."""
    if metadata.uneven is None:
        return ZarrArray(folder, metadata, trust_keys=False)
    codec = metadata.codec
    is_sharded = isinstance(codec, ShardCodec) and not codec.pipeline.codecs
    return (UnevenShards if is_sharded else UnevenChunks)(folder, metadata)


class _Uneven(ZarrArray):
    def __init__(self, folder: Folder, metadata: ZarrMetadata) -> None:
        super().__init__(folder, metadata, trust_keys=False)
        assert metadata.uneven
        self._edges, self._codec_for = metadata.uneven

    def _spans(self, cell: Sequence[int]) -> list[range]:
        return [edges.span(index) for edges, index in zip(self._edges, cell, strict=True)]

    async def describe(self) -> dict[str, Any]:
        runs = [list(map(list, edges.runs)) for edges in self._edges]
        return await super().describe() | {"chunk_runs": runs}


class UnevenChunks(_Uneven):
    """Its `chunk_shape` is the largest size on each axis, which only guides how reads are cut."""

    has_even_grid = False

    def extent(self, cell: Cell) -> tuple[int, ...]:
        spans = zip(self._spans(cell), self.shape, strict=True)
        return tuple(min(span.stop, size) - span.start for span, size in spans)

    def cost(self, region: Region) -> Cost:
        if not all(region):
            return Cost()
        counts, lengths = [], []
        for edges, indices in zip(self._edges, region, strict=True):
            first, last = edges.cell(indices[0]), edges.cell(indices[-1])
            counts.append(min(len(indices), last - first + 1))
            covered = edges.span(last).stop - edges.span(first).start
            lengths.append(min(covered, counts[-1] * edges.largest))
        return Cost(math.prod(counts), math.prod(lengths) * self.dtype.itemsize)

    async def plan(self, region: Region, context: ReadContext) -> Batch:
        tasks = plan_uneven_tasks(region, self.shape, self._edges)
        cells = tasks[:, CELL].tolist()
        shapes: dict[tuple[int, ...], int] = {}
        locations = []
        for cell in cells:
            number = shapes.setdefault(tuple(map(len, self._spans(cell))), len(shapes))
            locations.append(Location(self.metadata.keys.key(cell), codec=number))
        return Batch(
            self.storage.id,
            tasks,
            tuple(axis.step for axis in region),
            LocationTable.of(locations),
            list(map(self._codec_for, shapes)),
            self.chunk_bytes,
            self.stored_limit,
            self.fill,
            self.dtype,
        )


class UnevenShards(_Uneven):
    """The inner chunks are regular, since their shape divides that of every shard."""

    def shard_reads(self, cells: NDArray[np.int64]) -> list[ShardRead]:
        groups = defaultdict(list)
        for cell, start in zip(cells.tolist(), (cells * self.chunk_shape).tolist(), strict=True):
            position = tuple(edges.cell(at) for edges, at in zip(self._edges, start, strict=True))
            groups[position].append(tuple(cell))
        reads = []
        for position, members in groups.items():
            spans = self._spans(position)
            shard = self._codec_for(tuple(map(len, spans)))
            assert isinstance(shard, ShardCodec)
            first = tuple(span.start // n for span, n in zip(spans, self.chunk_shape, strict=True))
            reads.append(ShardRead(position, shard, first, members))
        return reads
