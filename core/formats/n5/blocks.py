"""An N5 dataset's blocks: a big-endian header, then compressed values, first axis fastest."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.chunks import ChunkCodec, Shape
from arrayfs.core.codecs.specs import check_decoded_size
from arrayfs.core.formats.n5 import FORMAT
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import KeyPattern, Locations
from arrayfs.core.model.array import Axis
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext

_PLAIN, _COUNTED = 0, 1
LZ4_RECORD = struct.Struct("<8sBIII")
LZ4_MAGIC = b"LZ4Block"
LZ4_STORED, LZ4_COMPRESSED = 1, 2
LZ4_SEED = 0x9747B28C
LZ4_CHECKSUM_MASK = 0x0FFFFFFF
KEYS = KeyPattern("/")


class N5Array(ChunkedArray):
    writer = FORMAT.writers["n5"]

    def __init__(
        self,
        folder: Folder,
        axes: Sequence[Axis],
        dtype: DType,
        attributes: Mapping[str, Any],
        compression: Mapping[str, Any],
    ) -> None:
        codec = BlockCodec(tuple(axis.grid.size for axis in axes), dtype, compression["type"])
        super().__init__(
            folder.engine, folder, "n5", axes, dtype, attributes, np.zeros((), dtype), [codec]
        )
        self.compression = compression

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        return KEYS


@dataclass(frozen=True)
class BlockCodec(ChunkCodec):
    shape: Shape
    dtype: DType
    compression: str

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        shape, start = self._parse_header(data)
        size = math.prod(shape) * self.dtype.itemsize
        body = DECOMPRESSORS[self.compression](memoryview(data)[start:], size)
        check_decoded_size(body, size)
        block: NDArray[Any] = np.ndarray(shape, self.dtype.newbyteorder(">"), body, order="F")
        if all(size >= needed for size, needed in zip(shape, extent, strict=True)):
            return block
        # It was an edge block before the dataset grew.
        padded = np.zeros(self.shape, self.dtype)
        padded[regions.as_index(regions.whole(shape))] = block
        return padded

    def _parse_header(self, data: Bytes) -> tuple[tuple[int, ...], int]:
        """The block's own shape, and where its values start."""
        if not data:
            raise Damaged("the block is empty")
        try:
            mode, rank = struct.unpack_from(">HH", data)
            if mode not in (_PLAIN, _COUNTED):
                raise Damaged(f"the block has mode {mode}, so it holds no array")
            if rank != len(self.shape):
                raise Damaged(f"the block has {rank} axes where the array has {len(self.shape)}")
            numbers = struct.unpack_from(f">{rank + mode}I", data, 4)
        except struct.error:
            raise Damaged(f"truncated: {len(data)} bytes cannot hold the block's header") from None
        shape = numbers[:rank]
        if any(size > most for size, most in zip(shape, self.shape, strict=True)):
            raise Damaged(
                f"the block's size {list(shape)} is over the blockSize {list(self.shape)}"
            )
        if mode == _COUNTED and numbers[-1] != math.prod(shape):
            raise Damaged(f"the block holds {numbers[-1]} values for a size of {list(shape)}")
        return shape, 4 + 4 * len(numbers)


def unlz4_java(data: Bytes, limit: int) -> Bytes:
    """The records of lz4-java's block stream; or one bare block of `limit` bytes, as z5 writes."""
    import xxhash

    if data[: len(LZ4_MAGIC)] != LZ4_MAGIC:
        return _unlz4_bare(data, limit)
    parts, rest = [], memoryview(data)
    while rest:
        if len(rest) < LZ4_RECORD.size:
            raise Damaged("the lz4 data is truncated")
        magic, token, stored, size, checksum = LZ4_RECORD.unpack_from(rest)
        if magic != LZ4_MAGIC or token >> 4 not in (LZ4_STORED, LZ4_COMPRESSED):
            raise Damaged("the lz4 data is damaged: a record has no header")
        if size == stored == 0:
            break
        if size > limit:
            raise Damaged("wrong size: the lz4 data holds more than the block")
        body, rest = rest[LZ4_RECORD.size :][:stored], rest[LZ4_RECORD.size + stored :]
        if len(body) < stored:
            raise Damaged("the lz4 data is truncated")
        part = body if token >> 4 == LZ4_STORED else _unlz4_bare(body, size)
        if xxhash.xxh32_intdigest(part, LZ4_SEED) & LZ4_CHECKSUM_MASK != checksum:
            raise Damaged("the lz4 checksum does not match")
        parts.append(part)
        limit -= len(part)
    return b"".join(parts)


def _unlz4_bare(data: Bytes, size: int) -> Bytes:
    return compression.unlz4(size.to_bytes(4, "little") + data, size)


DECOMPRESSORS: dict[str, Callable[[Bytes, int], Bytes]] = {
    **{name: compression.DECOMPRESSORS[name] for name in ("gzip", "zlib", "blosc", "zstd")},
    "raw": lambda data, _: data,
    "bzip2": compression.unbz2,
    "xz": compression.unlzma,
    "lz4": unlz4_java,
}
