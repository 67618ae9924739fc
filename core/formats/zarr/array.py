"""A zarr array of either version, once its metadata is parsed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Changed, Damaged
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.chunks import ChunkCodec, Shape
from arrayfs.core.formats.zarr import FORMAT
from arrayfs.core.formats.zarr.keys import namings
from arrayfs.core.formats.zarr.shard_index import find_chunks
from arrayfs.core.formats.zarr.sharding import NO_FILL, ShardCodec, read_by_range
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import CELL, Batch, KeyPattern, Location, Locations, LocationTable
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import annotate, with_quantities
from arrayfs.core.model.chunk_names import ChunkNames, Chunks, Naming
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.marker import Marker
from arrayfs.core.model.planner import group_rows
from arrayfs.core.native import Delivery
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.regions import Cell, Grid
from arrayfs.core.runtime.context import ReadContext

_CONCURRENT_INDEXES = 64


class UnevenGrid(NamedTuple):
    edges: Sequence[Edges]
    codec_for: Callable[[Shape], ChunkCodec]
    """For a stored object of that shape."""


@dataclass(frozen=True)
class ZarrMetadata:
    format: str
    shape: tuple[int, ...]
    fill: NDArray[Any]
    """0-d, of the array's dtype."""
    codec: ChunkCodec
    """Decodes a whole stored object."""
    keys: KeyPattern
    labels: Sequence[str]
    attributes: Mapping[str, Any]
    units: Sequence[object] = ()
    """The unit of each axis, if a sibling array of coordinates gives one."""
    missing: float | None = None
    states_keys: bool = True
    """False if `keys` is only a default, which old writers did not always follow."""
    knows_fill: bool = True
    """False if an absent chunk has no known values. `fill` then only tells the dtype."""
    uneven: UnevenGrid | None = None
    """If it is set, `codec` is for the largest size on each axis."""
    marker: Marker | None = None


class ZarrArray(ChunkedArray):
    """Its chunks are the smallest units that can be fetched alone: inner chunks, if sharded."""

    def __init__(self, folder: Folder, metadata: ZarrMetadata, trust_keys: bool = True) -> None:
        """Without `trust_keys`, an absent chunk is looked for under other names too."""
        self.metadata = metadata
        possible = namings(metadata.keys, metadata.states_keys)
        self.names = ChunkNames(folder, metadata.codec.shape, possible[: 1 if trust_keys else None])
        codec = metadata.codec
        self._shard = read_by_range(codec)
        while shard := read_by_range(codec):
            codec = shard.inner
        axes = [Axis(size, Grid(n)) for size, n in zip(metadata.shape, codec.shape, strict=True)]
        axes = annotate(axes, list(metadata.labels), None, list(metadata.units))
        axes = with_quantities(axes, metadata.attributes.get("dimension_units"))
        fill = metadata.fill
        super().__init__(
            folder.engine,
            folder,
            metadata.format,
            axes,
            fill.dtype,
            metadata.attributes,
            fill,
            [codec],
        )
        if fill.dtype.hasobject:  # The memory of a chunk is in the objects that it points to.
            self.chunk_bytes = codec.working_size
        if not metadata.knows_fill:
            self.require_every_chunk()
        self.missing = metadata.missing
        self.writer = FORMAT.writers[metadata.format]
        if metadata.format == "zarr2":
            self.attributes_name = ".zattrs"
        if metadata.marker:
            self.depend_on(metadata.marker)

    async def describe(self) -> dict[str, Any]:
        shards = {"shards": list(self._shard.shape)} if self._shard else {}
        return await super().describe() | shards

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        if not self._shard:
            return self.metadata.keys
        table = LocationTable.absent(len(cells))
        positions, within = self.place_in_shards(cells)
        left = dict(group_rows(positions))

        async def search(naming: Naming, position: Cell) -> None:
            name, rows = naming.key(position), left[position]
            shard = self.shard_at(position)
            try:
                if await self._search(shard, Location(name), within[rows], rows, table, context):
                    del left[position]
            except (Changed, Damaged):
                self.folder.forget(name)
                raise

        async def read_indexes(naming: Naming, is_last: bool) -> Chunks:
            await for_each(partial(search, naming), list(left), _CONCURRENT_INDEXES)
            # No name of a shard depends on its extent.
            absent = np.array([(position, self.chunk_shape) for position in left], np.int64)
            return absent.reshape(len(left), 2, len(self.shape))

        await self.names.search(len(left), read_indexes, context)
        return table

    async def run(
        self, batch: Batch, out: NDArray[Any], context: ReadContext, delivery: Delivery | None
    ) -> Batch | None:
        run = partial(super().run, out=out, context=context, delivery=delivery)
        absent = await (run(batch) if self._shard else self.names.run(batch, run, context))
        if absent and not self.metadata.knows_fill:
            raise Damaged(f"{self.name}: chunk {tuple(absent.tasks[0, CELL].tolist())} {NO_FILL}")
        return absent

    def place_in_shards(
        self, cells: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each chunk: the position of its stored shard, and its cell within that."""
        assert self._shard
        return np.divmod(cells, self._chunks_in(self._shard))

    def shard_at(self, position: Cell) -> ShardCodec:
        assert self._shard
        return self._shard

    def _chunks_in(self, shard: ShardCodec) -> NDArray[np.int64]:
        return np.array(shard.shape, np.int64) // np.array(self.chunk_shape, np.int64)

    async def _search(
        self,
        shard: ShardCodec,
        where: Location,
        cells: NDArray[np.int64],
        rows: NDArray[np.intp],
        table: LocationTable,
        context: ReadContext,
    ) -> bool:
        """Enter the `cells` that the shard holds as those `rows`. False if the shard is absent."""
        nested, positions = read_by_range(shard.inner), cells
        if nested:
            positions, cells = np.divmod(cells, self._chunks_in(nested))
        found = await find_chunks(self.folder, shard, where, positions, context)
        if found is None:
            return False
        version, spans = found
        present = spans[:, 0] < spans[:, 1]
        rows, spans = rows[present], spans[present]
        if not nested:
            table.add(where.key, version, rows, spans)
            return True
        cells = cells[present]

        async def descend(group: tuple[tuple[int, ...], NDArray[np.intp]]) -> None:
            span, members = group
            inner = Location(where.key, range(*span), version)
            await self._search(nested, inner, cells[members], rows[members], table, context)

        await for_each(descend, group_rows(spans), _CONCURRENT_INDEXES)
        return True
