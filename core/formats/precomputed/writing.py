"""Encoding the chunks and shards of a precomputed scale."""

import itertools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, ReadOnly, brief
from arrayfs.core.base.limits import human_size
from arrayfs.core.codecs.compression import DECOMPRESSORS
from arrayfs.core.codecs.compressors import COMPRESSORS
from arrayfs.core.formats.precomputed import segmentation_encoder
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.formats.precomputed.sharded import Minishard, ShardedScale
from arrayfs.core.formats.precomputed.unsharded import SUFFIXES, UnshardedScale
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import laid_out
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.runtime.buffers import Bytes, bytes_of
from arrayfs.core.stores.backend import Fetched
from arrayfs.core.writing.storage import Storage

_BOUNDS = re.compile(r"(-?[0-9]+)-(-?[0-9]+)")


class _ScaleStorage(Storage):
    padded = False

    def __init__(self, array: Scale, shard_shape: Sequence[int]) -> None:
        super().__init__(array, np.zeros((), array.dtype), array.chunk_shape, shard_shape)
        self._encoding = array.settings["encoding"].lower()
        self._block = array.settings.get("compressed_segmentation_block_size", ())
        if self._encoding not in ("raw", "compressed_segmentation"):
            raise ReadOnly(
                f"only raw and compressed_segmentation are written, not {brief(self._encoding)}"
            )
        if len(array.settings["chunk_sizes"]) > 1:
            raise ReadOnly("it is stored in several chunk sizes, which would come to differ")

    def encode(self, chunk: NDArray[Any]) -> Bytes:
        if self._encoding == "raw":
            return laid_out(chunk, Layout.dense(chunk.shape, chunk.dtype, (3, 2, 1, 0)))
        return segmentation_encoder.encode(chunk, self._block)


class UnshardedStorage(_ScaleStorage):
    """Chunks get the suffix that the others have, since cloud-volume would prefer that name."""

    def __init__(self, array: UnshardedScale) -> None:
        super().__init__(array, array.chunk_shape)
        self._scale = array
        self._suffix = ""

    async def prepare(self) -> None:
        suffixes = await self._scale.suffixes()
        if len(suffixes) > 1:
            raise ReadOnly(f"{self.array.name}: its chunks have different suffixes, {suffixes}")
        self._suffix = next(iter(suffixes), "")

    def name_of(self, cell: Cell) -> str:
        return self._scale.keys.key(cell, self._scale.extent(cell)) + (
            self._suffix and f".{self._suffix}"
        )

    def shard_named(self, name: str) -> Cell | None:
        """Also of a chunk that was clipped at another edge than today's."""
        found = [_BOUNDS.fullmatch(part) for part in name.partition(".")[0].split("_")]
        if len(found) != 3 or name.partition(".")[2] != self._suffix:
            return None
        cell = []
        for bounds, axis in zip(found, self.array.axes, strict=False):
            if not bounds or (int(bounds[1]) - axis.origin) % axis.grid.size:
                return None
            cell.append((int(bounds[1]) - axis.origin) // axis.grid.size)
        return (*cell, 0) if min(cell) >= 0 else None

    def unpack(self, stored: Fetched) -> dict[Any, Bytes]:
        if not self._suffix or (stored.info.unpacked and self._suffix == "gz"):
            return super().unpack(stored)
        return {(): DECOMPRESSORS[SUFFIXES[self._suffix]](stored.data, self.array.stored_limit)}

    def pack(self, chunks: Mapping[Any, Bytes]) -> Sequence[Bytes]:
        if self._suffix == "br":
            import cramjam

            return [bytes(cramjam.brotli.compress(bytes(chunks[()]), 5))]
        if self._suffix:
            return [COMPRESSORS[SUFFIXES[self._suffix]]({}, chunks[()])]
        return super().pack(chunks)


class ShardedStorage(_ScaleStorage):
    """Where shards are no boxes, as under a hash, the whole scale counts as one box."""

    def __init__(self, array: ShardedScale) -> None:
        self._sharding = array.sharding
        box = self._sharding.box()
        self.is_boxed = box is not None
        counts = box or [max(1, axis.grid.count(range(axis.size))) for axis in array.axes[:3]]
        shape = map(math.prod, zip((*counts, 1), array.chunk_shape, strict=True))
        super().__init__(array, tuple(shape))
        if self._sharding.index_size > limits.SHARD_INDEX_BYTES:
            raise ReadOnly(
                f"its shard index is over the limit of {human_size(limits.SHARD_INDEX_BYTES)}"
            )

    def name_of(self, cell: Cell) -> str:
        return self._sharding.place(self._sharding.chunk_id(cell))[0]

    def slot(self, cell: Cell) -> Hashable:
        return self._sharding.chunk_id(cell)

    def encode(self, chunk: NDArray[Any]) -> Bytes:
        return _gzip_if(self._sharding.gzipped_data, super().encode(chunk))

    def unpack(self, stored: Fetched) -> dict[Any, Bytes]:
        shard, index_size = memoryview(stored.data), self._sharding.index_size
        if len(shard) < index_size:
            raise Damaged(f"truncated: {len(shard)} bytes cannot hold an index of {index_size}")

        def part(start: int, size: int) -> Bytes:
            if size <= 0 or index_size + start + size > len(shard):
                raise Damaged("truncated or damaged: an index points past the shard's end")
            return shard[index_size + start :][:size]

        entries = np.frombuffer(shard[:index_size], "<u8").reshape(-1, 2)
        chunks = {}
        for start, stop in entries[entries[:, 0] != entries[:, 1]].tolist():
            minishard = Minishard.parse(part(start, stop - start), self._sharding.gzipped_indexes)
            for chunk_id, at, size in zip(*(row.tolist() for row in minishard), strict=True):
                chunks[chunk_id] = part(at, size)
        return chunks

    def pack(self, chunks: Mapping[Any, Bytes]) -> Sequence[Bytes]:
        entries = np.zeros((self._sharding.index_size // 16, 2), "<u8")
        placed = sorted((self._sharding.place(chunk_id)[1], chunk_id) for chunk_id in chunks)
        body: list[Bytes] = []
        offset = 0
        for minishard, members in itertools.groupby(placed, lambda pair: pair[0]):
            ids = [chunk_id for _, chunk_id in members]
            sizes = [len(chunks[chunk_id]) for chunk_id in ids]
            deltas = [b - a for a, b in itertools.pairwise([0, *ids])]
            rows = np.array([deltas, [offset] + [0] * (len(ids) - 1), sizes], "<u8")
            index = _gzip_if(self._sharding.gzipped_indexes, bytes_of(rows))
            body += [*(chunks[chunk_id] for chunk_id in ids), index]
            offset += sum(sizes) + len(index)
            entries[minishard] = offset - len(index), offset
        return [bytes_of(entries), *body]


def _gzip_if(wanted: bool, data: Bytes) -> Bytes:
    return COMPRESSORS["gzip"]({}, data) if wanted else data
