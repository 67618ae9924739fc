"""A zarr array of either version, once its metadata is parsed."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, Damaged, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.formats.zarr.decoders import Decoder
from arrayfs.core.formats.zarr.sharding import ShardDecoder
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Axis
from arrayfs.core.model.axes import annotate, with_quantities
from arrayfs.core.model.chunked import Cell, ChunkedArray, Location
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import Span

_CONCURRENT_INDEXES = 64


@dataclass(frozen=True)
class ZarrMetadata:
    format: str
    shape: tuple[int, ...]
    fill: NDArray[Any]
    """0-d, of the array's dtype."""
    decoder: Decoder
    """Of a whole stored object."""
    key: Callable[[Cell], str]
    labels: Sequence[str]
    attributes: Mapping[str, Any]
    units: Sequence[object] = ()
    """Of the coordinates along each axis, if other arrays tell."""
    missing: float | None = None


class ZarrArray(ChunkedArray):
    """Its chunks are the smallest units that can be fetched alone: inner chunks, if sharded."""

    def __init__(self, folder: Folder, metadata: ZarrMetadata) -> None:
        self.metadata = metadata
        self._shards: list[ShardDecoder] = []
        decoder = metadata.decoder
        while isinstance(decoder, ShardDecoder) and decoder.by_range:
            self._shards.append(decoder)
            decoder = decoder.inner
        self._decoder = decoder
        axes = [Axis(size, Grid(n)) for size, n in zip(metadata.shape, decoder.shape, strict=True)]
        axes = annotate(axes, list(metadata.labels), None, list(metadata.units))
        axes = with_quantities(axes, metadata.attributes.get("dimension_units"))
        fill = metadata.fill
        super().__init__(
            folder,
            metadata.format,
            axes,
            fill.dtype,
            metadata.attributes,
            fill,
            decoder.uncompressed,
        )
        self.missing = metadata.missing
        self.stored_limit = max(self.stored_limit, decoder.stored_size + MiB)

    async def describe(self) -> dict[str, Any]:
        shards = {"shards": list(self._shards[0].shape)} if self._shards else {}
        return await super().describe() | shards

    def layout_under(self, codec: str) -> Layout | None:
        return self._decoder.layout_under(codec)

    def decode(self, data: Bytes, cell: Cell) -> NDArray[Any]:
        return self._decoder.decode(data)

    def decode_part(self, data: Bytes, cell: Cell, inside: Region) -> NDArray[Any]:
        return self._decoder.decode_part(data, inside)

    def decode_into(self, data: Bytes, cell: Cell, inside: Region, out: NDArray[Any]) -> None:
        if not self._decoder.decode_into(data, inside, out):
            super().decode_into(data, cell, inside, out)

    async def locate(self, cells: Sequence[Cell]) -> Sequence[Location | None]:
        if not self._shards:
            return [Location(self.metadata.key(cell)) for cell in cells]
        found: dict[Cell, Location] = {}

        async def search(group: tuple[Cell, list[Cell]]) -> None:
            name = self.metadata.key(group[0])
            try:
                await self._search(0, Location(name), group[1], found)
            except (Changed, Damaged):
                self.folder.forget(name)
                raise

        await for_each(search, self._group(0, cells), _CONCURRENT_INDEXES)
        return [found.get(cell) for cell in cells]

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
        self, level: int, where: Location, cells: Sequence[Cell], found: dict[Cell, Location]
    ) -> None:
        shard = self._shards[level]
        indexed = await self._read_index(shard, where)
        if indexed is None:
            return
        index, extent, where = indexed
        deeper = []
        with naming(self.folder.locate(where.name)):
            for position, members in self._group(level + 1, cells):
                within = tuple(i % n for i, n in zip(position, shard.cells, strict=True))
                if part := shard.find(index, within, len(extent)):
                    deeper.append((where._replace(part=extent[part.start : part.stop]), members))
        if level + 1 == len(self._shards):
            found.update((members[0], location) for location, members in deeper)
        else:
            await for_each(
                lambda inner: self._search(level + 1, inner[0], inner[1], found),
                deeper,
                _CONCURRENT_INDEXES,
            )

    async def _read_index(
        self, shard: ShardDecoder, where: Location
    ) -> tuple[NDArray[np.uint64], range, Location] | None:
        """The index, the shard's extent in its object, and `where` pinned to the version read."""
        subject = self.folder.locate(where.name)
        if where.pinned and where.part:
            extent = where.part
            with naming(subject):
                at = shard.index_range(len(extent))
            part = extent[at.start : at.stop]
            (data,) = await self.folder.read_parts(where.name, [part], where.pinned)
        else:
            span = Span(0, shard.index_size) if shard.index_at_start else Span(-shard.index_size)
            fetched = await self.folder.read(where.name, span, limit=limits.SHARD_INDEX_BYTES)
            if fetched is None:
                return None
            data, extent = fetched.data, range(fetched.info.size)
            where = where._replace(pinned=fetched.info)
        with naming(subject):
            shard.index_range(len(extent))
            # Checking the checksum again is cheaper than caching the result: it makes no copy.
            index = await self.engine.compute(partial(shard.decode_index, data), len(data) // 16)
        return index, extent, where
