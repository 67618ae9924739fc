"""An N5 dataset's blocks: a big-endian header, then compressed values, first axis fastest."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.chunks import ChunkCodec, Shape, decode_natively
from arrayfs.core.codecs.decoders import make_decoder
from arrayfs.core.codecs.specs import check_decoded_size
from arrayfs.core.formats.n5 import FORMAT
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import KeyPattern, Locations
from arrayfs.core.model.array import Axis
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.native import Decoder, read_block_header
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext

LZ4_RECORD = struct.Struct("<8sBIII")
LZ4_MAGIC = b"LZ4Block"
LZ4_STORED, LZ4_COMPRESSED = 1, 2
LZ4_SEED = 0x9747B28C
LZ4_CHECKSUM_MASK = 0x0FFFFFFF
_NATIVE = ("raw", "gzip", "zlib", "blosc", "zstd")  # N5 frames LZ4 in its own way.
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

    @cached_property
    def native(self) -> Decoder | None:
        if self.compression not in _NATIVE:
            return None
        size = math.prod(self.shape) * self.dtype.itemsize
        steps = [] if self.compression == "raw" else [(self.compression, 0, size)]
        return make_decoder("headed", self.shape, self.dtype.newbyteorder(">"), steps)

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        if self.native:
            return decode_natively(self.native, self.dtype, data, extent)
        shape, start = read_block_header(data, self.shape)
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
