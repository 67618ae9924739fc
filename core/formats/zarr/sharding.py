"""Zarr v3 shards: many inner chunks in one object, behind an index."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.formats.zarr.codecs import Codec, Pipeline
from arrayfs.core.formats.zarr.decoders import Decoder
from arrayfs.core.model.chunked import Cell
from arrayfs.core.numeric.regions import as_index
from arrayfs.core.runtime.buffers import Bytes, allocate_array

ABSENT = (1 << 64) - 1


class ShardDecoder(Decoder):
    """Decodes a shard whole. One with no `codecs` around it can be read by range instead."""

    def __init__(
        self,
        shape: Sequence[int],
        order: Sequence[int],
        inner: Decoder,
        index: Decoder,
        index_at_start: bool,
        codecs: Sequence[Codec],
        fill: NDArray[Any],
    ) -> None:
        """`order` is that of the array's axes in the index."""
        self.shape = tuple(shape)
        self.inner = inner
        self.cells = tuple(size // part for size, part in zip(shape, inner.shape, strict=True))
        self.index_size = index.stored_size
        self.index_at_start = index_at_start
        self.by_range = not codecs
        self.order = order
        self.index = index
        self.fill = fill
        # Writers may leave gaps between the inner chunks.
        most = 2 * math.prod(self.cells) * inner.stored_size + self.index_size + MiB
        self.pipeline = Pipeline(codecs, most, exact=False)
        self.stored_size = self.pipeline.stored_size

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
            index = self.index.decode(data)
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

    def decode(self, data: Bytes) -> NDArray[Any]:
        shard = memoryview(self.pipeline.decode(data))
        at = self.index_range(len(shard))
        index = self.decode_index(shard[at.start : at.stop])
        out = allocate_array(self.shape, self.fill.dtype)
        for cell in itertools.product(*map(range, self.cells)):
            box = [range(i * n, (i + 1) * n) for i, n in zip(cell, self.inner.shape, strict=True)]
            part = self.find(index, cell, len(shard))
            with naming(f"inner chunk {cell}"):
                out[as_index(tuple(box))] = (
                    self.inner.decode(shard[part.start : part.stop]) if part else self.fill
                )
        return out
