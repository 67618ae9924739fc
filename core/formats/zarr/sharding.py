"""Zarr v3 shards: many inner chunks in one object, behind an index."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.codecs.chunks import ChunkCodec, Shape
from arrayfs.core.codecs.specs import Pipeline
from arrayfs.core.numeric.blocks import cell_region
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Cell, Grid, as_index
from arrayfs.core.runtime.buffers import Bytes, allocate_array

ABSENT = (1 << 64) - 1
NO_FILL = "is absent, and the fill_value is null, so its values are unknown"


@dataclass(frozen=True)
class ShardCodec(ChunkCodec):
    """Decodes a shard whole. One with no codecs around it can be read by range instead."""

    shape: Shape
    order: Shape
    """The order of the array's axes in the index."""
    inner: ChunkCodec
    index: ChunkCodec
    index_at_start: bool
    pipeline: Pipeline
    dtype: DType
    fill: bytes | None
    """With None, an absent inner chunk is damage."""

    @cached_property
    def cells(self) -> Shape:
        return tuple(size // part for size, part in zip(self.shape, self.inner.shape, strict=True))

    @property
    def index_size(self) -> int:
        return self.index.stored_size

    @property
    def stored_size(self) -> int:
        return self.pipeline.stored_size

    def index_range(self, shard_size: int) -> range:
        if shard_size < self.index_size:
            raise Damaged(
                f"truncated: {shard_size} bytes cannot hold a shard index of {self.index_size}"
            )
        start = 0 if self.index_at_start else shard_size - self.index_size
        return range(start, start + self.index_size)

    def decode_index(self, data: Bytes) -> NDArray[np.uint64]:
        """Offset and length, by inner chunk, with the axes in the array's order."""
        with naming("the shard index"):
            index = self.index.decode(data, self.index.shape)
        return index.transpose([*np.argsort(self.order), len(self.order)])

    def find(self, index: NDArray[np.uint64], cell: Cell, shard_size: int) -> range | None:
        """The bytes of an inner chunk within the shard; None if it is absent."""
        offset, length = index[cell].tolist()
        if offset == length == ABSENT:
            return None
        if offset + length > shard_size:
            raise Damaged(
                f"the shard index puts inner chunk {cell} at bytes {offset} to {offset + length}, "
                f"past the shard's end at {shard_size}"
            )
        if not 0 < length <= 2 * self.inner.stored_size + MiB:
            raise Damaged(f"the shard index gives inner chunk {cell} a size of {length} bytes")
        return range(offset, offset + length)

    def unpack(self, data: Bytes) -> dict[Cell, Bytes]:
        """The encoded inner chunks that a whole shard holds."""
        shard = memoryview(self.pipeline.decode(data))
        at = self.index_range(len(shard))
        index = self.decode_index(shard[at.start : at.stop])
        listed = np.argwhere(np.asarray((index != ABSENT).any(axis=-1))).tolist()
        parts = {cell: self.find(index, cell, len(shard)) for cell in map(tuple, listed)}
        return {cell: shard[part.start : part.stop] for cell, part in parts.items() if part}

    def inner_chunk(self, values: NDArray[Any], cell: Cell) -> NDArray[Any]:
        """The view of a decoded shard that is the inner chunk `cell`."""
        return values[as_index(cell_region(self.shape, list(map(Grid, self.inner.shape)), cell))]

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        chunks = self.unpack(data)
        out = allocate_array(self.shape, self.dtype)
        for cell in np.ndindex(self.cells):
            with naming(f"inner chunk {cell}"):
                if cell in chunks:
                    values = self.inner.decode(chunks[cell], self.inner.shape)
                elif self.fill is None:
                    raise Damaged(f"it {NO_FILL}")
                else:
                    values = np.ndarray((), self.dtype, self.fill)
                self.inner_chunk(out, cell)[...] = values
        return out
