"""A zarr array of either version, once its metadata is parsed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, Damaged, naming
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.chunks import ChunkCodec
from arrayfs.core.formats.zarr import FORMAT
from arrayfs.core.formats.zarr.sharding import ShardCodec
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import KeyPattern, Location, Locations
from arrayfs.core.io.source import EXACT
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import annotate, with_quantities
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.marker import Marker
from arrayfs.core.numeric.regions import Cell, Grid
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import Span

_CONCURRENT_INDEXES = 64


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
    marker: Marker | None = None


class ZarrArray(ChunkedArray):
    """Its chunks are the smallest units that can be fetched alone: inner chunks, if sharded."""

    def __init__(self, folder: Folder, metadata: ZarrMetadata) -> None:
        self.metadata = metadata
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
        self.missing = metadata.missing
        self.writer = FORMAT.writers[metadata.format]
        if metadata.marker:
            self.depend_on(metadata.marker)

    async def describe(self) -> dict[str, Any]:
        shards = {"shards": list(self._shards[0].shape)} if self._shards else {}
        return await super().describe() | shards

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        if not self._shards:
            return self.metadata.keys
        wanted = list(map(tuple, cells.tolist()))
        found: dict[Cell, Location] = {}

        async def search(group: tuple[Cell, list[Cell]]) -> None:
            name = self.metadata.keys.key(group[0])
            try:
                await self._search(0, Location(name), group[1], found, context)
            except (Changed, Damaged):
                self.folder.forget(name)
                raise

        await for_each(search, self._group(0, wanted), _CONCURRENT_INDEXES)
        return [found.get(cell) for cell in wanted]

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
        level: int,
        where: Location,
        cells: Sequence[Cell],
        found: dict[Cell, Location],
        context: ReadContext,
    ) -> None:
        shard = self._shards[level]
        indexed = await self._read_index(shard, where, context)
        if indexed is None:
            return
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
            await for_each(
                lambda inner: self._search(level + 1, inner[0], inner[1], found, context),
                deeper,
                _CONCURRENT_INDEXES,
            )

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
