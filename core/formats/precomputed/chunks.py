"""The encodings of a precomputed chunk. Each gives x, y, z and channel, clipped at the edges."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.formats.precomputed import images, segmentation
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.metadata import expect, expect_shape
from arrayfs.core.model.array import Axis
from arrayfs.core.model.chunked import Cell, ChunkedArray
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes, allocate_array

Shape = tuple[int, ...]
DecodeInto = Callable[[Bytes, Shape, Region, NDArray[Any]], None]
"""Fills its last argument with a region of a chunk of that shape."""


@dataclass(frozen=True)
class ChunkDecoder:
    decode_into: DecodeInto
    stored_size: int = 0
    """At most, if that can be far more than the chunk."""
    working_size: int = 0
    """The memory that decoding takes, if that is more than the chunk."""
    refusal: str = ""
    """Why no chunk can be read. It waits for a read, so that other scales stay within reach."""


class Scale(ChunkedArray):
    """A subclass finds the chunks."""

    volume: Folder
    """The folder of `info`, which is its `attributes`."""
    settings: Mapping[str, Any]
    """Its entry among the scales there."""

    def __init__(
        self,
        folder: Folder,
        axes: Sequence[Axis],
        dtype: DType,
        info: Mapping[str, Any],
        decoder: ChunkDecoder,
    ) -> None:
        super().__init__(folder, "precomputed", axes, dtype, info, np.zeros((), dtype))
        self.stored_limit = max(self.stored_limit, decoder.stored_size + MiB)
        self.working_bytes = max(self.working_bytes, decoder.working_size)
        self._decoder = decoder

    async def read(self, region: Region, out: NDArray[Any]) -> None:
        if self._decoder.refusal:
            raise Damaged(f"{self.name}: {self._decoder.refusal}")
        await super().read(region, out)

    async def lend(self, region: Region, use: Callable[[NDArray[Any]], None]) -> bool:
        return False  # Chunks are decoded straight into place, so there is no copy to save.

    def decode(self, data: Bytes, cell: Cell) -> NDArray[Any]:
        out = allocate_array(self.extent(cell), self.dtype)
        self.decode_into(data, cell, regions.whole(out.shape), out)
        return out

    def decode_into(self, data: Bytes, cell: Cell, inside: Region, out: NDArray[Any]) -> None:
        if not data:
            raise Damaged("the chunk is empty")
        self._decoder.decode_into(data, self.extent(cell), inside, out)


def chunk_decoder(scale: Mapping[str, Any], dtype: DType, chunk: Shape) -> ChunkDecoder:
    encoding = expect(scale.get("encoding"), str, "encoding").lower()
    size, channels = math.prod(chunk) * dtype.itemsize, chunk[3]
    if encoding == "raw":
        return ChunkDecoder(_whole(_decode_raw))
    if encoding == "jpeg":
        fits = dtype == np.uint8 and channels in (1, 3)
        decoder = ChunkDecoder(_whole(images.decode_jpeg), 4 * size)
    elif encoding == "png":
        fits = dtype in (np.uint8, np.uint16) and channels <= 4
        decoder = ChunkDecoder(_whole(images.decode_png), working_size=4 * size)
    elif encoding == "compressed_segmentation":
        fits = dtype in (np.uint32, np.uint64)
        decoder = _segmentation_decoder(scale, dtype, chunk)
    else:
        refusal = f"the encoding {brief(encoding)} is not one that arrayfs knows"
        return ChunkDecoder(_whole(_decode_raw), refusal=refusal)
    if not fits:
        raise Damaged(f"the encoding {encoding} cannot hold {channels} channels of {dtype}")
    return decoder


def _segmentation_decoder(scale: Mapping[str, Any], dtype: DType, chunk: Shape) -> ChunkDecoder:
    key = "compressed_segmentation_block_size"
    block = expect_shape(scale.get(key), key, least=1, rank=3)
    padded = math.prod(size + -size % n for size, n in zip(chunk, (*block, 1), strict=True))
    if (size := padded * dtype.itemsize) > limits.CHUNK_BYTES:
        raise TooLarge(
            f"a chunk of whole blocks of {list(block)}, {human_size(size)}, is over the limit of "
            f"{human_size(limits.CHUNK_BYTES)}"
        )
    # At worst each voxel has a table entry, a 32-bit index and a block header of its own.
    return ChunkDecoder(partial(segmentation.decode_into, block), size + 12 * padded)


def _whole(decode: Callable[[Bytes, Shape, DType], NDArray[Any]]) -> DecodeInto:
    """For an encoding that cannot skip any of a chunk."""

    def decode_into(data: Bytes, shape: Shape, inside: Region, out: NDArray[Any]) -> None:
        out[...] = decode(data, shape, out.dtype)[regions.as_index(inside)]

    return decode_into


def _decode_raw(data: Bytes, shape: Shape, dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if len(data) != size:
        problem = "truncated, or of the wrong size" if len(data) < size else "wrong size"
        raise Damaged(f"{problem}: it holds {len(data)} bytes, not {size}")
    return np.ndarray(shape, dtype, data, order="F")
