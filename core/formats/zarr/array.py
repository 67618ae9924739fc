"""A zarr array of either version, once its metadata is parsed."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, Damaged, naming
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.chunks import ChunkCodec, Shape
from arrayfs.core.formats.zarr import FORMAT
from arrayfs.core.formats.zarr.keys import namings
from arrayfs.core.formats.zarr.sharding import NO_FILL, ShardCodec
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import CELL, Batch, KeyPattern, Location, Locations, LocationTable
from arrayfs.core.io.source import EXACT
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import annotate, with_quantities
from arrayfs.core.model.chunk_names import Chunk, ChunkNames, Naming
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.marker import Marker
from arrayfs.core.native import Delivery
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.regions import Cell, Grid
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import Span

_CONCURRENT_INDEXES = 64


class UnevenGrid(NamedTuple):
    edges: Sequence[Edges]
    codec_for: Callable[[Shape], ChunkCodec]
    """For a stored object of that shape."""


class ShardRead(NamedTuple):
    """The chunks that are wanted of one stored shard."""

    position: Cell
    codec: ShardCodec
    first: Cell
    """The shard's first chunk. It and `cells` count from the start of the array."""
    cells: Sequence[Cell]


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
        self._shards: list[ShardCodec] = []
        codec = metadata.codec
        while isinstance(codec, ShardCodec) and not codec.pipeline.codecs:
            self._shards.append(codec)
            codec = codec.inner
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
        shards = {"shards": list(self._shards[0].shape)} if self._shards else {}
        return await super().describe() | shards

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        if not self._shards:
            return self.metadata.keys
        found: dict[Cell, Location | None] = {}
        left = self.shard_reads(cells)

        async def search(naming: Naming, read: ShardRead) -> None:
            name = naming.key(read.position)
            within = [tuple(map(operator.sub, cell, read.first)) for cell in read.cells]
            inside: dict[Cell, Location] = {}
            try:
                if await self._search(read.codec, 0, Location(name), within, inside, context):
                    found.update(zip(read.cells, map(inside.get, within), strict=True))
            except (Changed, Damaged):
                self.folder.forget(name)
                raise

        async def read_indexes(naming: Naming, is_last: bool) -> list[Chunk]:
            await for_each(partial(search, naming), left, _CONCURRENT_INDEXES)
            left[:] = [read for read in left if read.cells[0] not in found]
            return [(read.position, ()) for read in left]

        await self.names.search(len(left), read_indexes, context)
        return LocationTable.of([found.get(tuple(cell)) for cell in cells.tolist()])

    async def run(
        self, batch: Batch, out: NDArray[Any], context: ReadContext, delivery: Delivery | None
    ) -> Batch | None:
        run = partial(super().run, out=out, context=context, delivery=delivery)
        absent = await (run(batch) if self._shards else self.names.run(batch, run, context))
        if absent and not self.metadata.knows_fill:
            raise Damaged(f"{self.name}: chunk {tuple(absent.tasks[0, CELL].tolist())} {NO_FILL}")
        return absent

    def shard_reads(self, cells: NDArray[np.int64]) -> list[ShardRead]:
        shard = self._shards[0]
        counts = list(map(operator.floordiv, shard.shape, self.chunk_shape))
        return [
            ShardRead(position, shard, tuple(map(operator.mul, position, counts)), members)
            for position, members in self._group(0, list(map(tuple, cells.tolist())))
        ]

    def _group(self, level: int, cells: Sequence[Cell]) -> list[tuple[Cell, list[Cell]]]:
        """`cells` by the shard of that level of nesting in which they lie."""
        if level == len(self._shards):
            return [(cell, [cell]) for cell in cells]
        counts = [a // b for a, b in zip(self._shards[level].shape, self.chunk_shape, strict=True)]
        groups = defaultdict(list)
        for cell in cells:
            groups[tuple(i // n for i, n in zip(cell, counts, strict=True))].append(cell)
        return list(groups.items())

    async def _search(
        self,
        shard: ShardCodec,
        level: int,
        where: Location,
        cells: Sequence[Cell],
        found: dict[Cell, Location],
        context: ReadContext,
    ) -> bool:
        """Add the `cells` that the shard holds to `found`. False if the shard is absent."""
        indexed = await self._read_index(shard, where, context)
        if indexed is None:
            return False
        index, extent, where = indexed
        deeper = []
        with naming(self.folder.locate(where.key)):
            for position, members in self._group(level + 1, cells):
                within = tuple(i % n for i, n in zip(position, shard.cells, strict=True))
                if part := shard.find(index, within, len(extent)):
                    deeper.append((where._replace(part=extent[part.start : part.stop]), members))
        if level + 1 == len(self._shards):
            found.update((members[0], location) for location, members in deeper)
        else:
            nested = self._shards[level + 1]

            async def descend(inner: tuple[Location, list[Cell]]) -> None:
                await self._search(nested, level + 1, *inner, found, context)

            await for_each(descend, deeper, _CONCURRENT_INDEXES)
        return True

    async def _read_index(
        self, shard: ShardCodec, where: Location, context: ReadContext
    ) -> tuple[NDArray[np.uint64], range, Location] | None:
        """The index, the shard's extent in its object, and `where` pinned to the version read."""
        subject = self.folder.locate(where.key)
        if where.pinned and where.part:
            extent = where.part
            with naming(subject):
                at = shard.index_range(len(extent))
            source = await self.folder.pinned(where.key, where.pinned, context)
            data = await source.read_at(extent.start + at.start, len(at), context, EXACT)
        else:
            span = Span(0, shard.index_size) if shard.index_at_start else Span(-shard.index_size)
            fetched = await self.folder.read(
                where.key, span, limit=limits.SHARD_INDEX_BYTES, context=context
            )
            if fetched is None:
                return None
            data, extent = fetched.data, range(fetched.info.size)
            where = where._replace(pinned=fetched.info)
        with naming(subject):
            shard.index_range(len(extent))
            # Checking the checksum again is cheaper than caching the result: it makes no copy.
            index = await self.engine.compute(
                partial(shard.decode_index, data), len(data) // 16, context
            )
        return index, extent, where
