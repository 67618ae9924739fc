"""The encodings of a precomputed chunk. Each gives x, y, z and channel, clipped at the edges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.chunks import ChunkCodec, Shape, decode_natively
from arrayfs.core.codecs.decoders import make_decoder
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.formats.precomputed import FORMAT, images
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import Batch
from arrayfs.core.model.array import Axis
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.native import Decoder
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext


@dataclass(frozen=True)
class ScaleCodec(ChunkCodec):
    shape: Shape
    dtype: DType
    encoding: str
    block: Shape = ()
    """For compressed_segmentation."""
    gzipped: bool = False

    @property
    def stored_size(self) -> int:
        if not self.block:
            return (4 if self.encoding == "jpeg" else 2) * self._size
        # At worst each voxel has a table entry, a 32-bit index and a block header of its own.
        return _padded_voxels(self.shape, self.block) * (self.dtype.itemsize + 12)

    @property
    def working_size(self) -> int:
        return 4 * self._size if self.encoding == "png" else 0

    @property
    def _size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def native(self) -> Decoder | None:
        if not (self.block or self.encoding == "raw"):
            return None
        steps = [("gzip", 0, self.stored_size + MiB)] if self.gzipped else []
        arrangement: Literal["labels", "clipped"] = "labels" if self.block else "clipped"
        return make_decoder(arrangement, self.shape, self.dtype, steps, self.block)

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        if self.native:
            return decode_natively(self.native, self.dtype, data, extent)
        if self.gzipped:
            data = compression.gunzip(data, self.stored_size + MiB)
        if not data:
            raise Damaged("the chunk is empty")
        return _IMAGES[self.encoding](data, extent, self.dtype)


class Scale(ChunkedArray):
    """One resolution of a volume. Its subclasses locate the chunks, in shards or one by one."""

    writer = FORMAT.writers["precomputed"]

    def __init__(
        self,
        volume: Folder,
        info: Mapping[str, Any],
        settings: Mapping[str, Any],
        axes: Sequence[Axis],
        codec: ScaleCodec,
    ) -> None:
        """`info` is stored in `volume`, and `settings` is this scale's entry in it."""
        folder, fill = volume.child(settings["key"]), np.zeros((), codec.dtype)
        super().__init__(
            folder.engine, folder, "precomputed", axes, fill.dtype, info, fill, [codec]
        )
        self.volume, self.settings = volume, settings
        self._codec = codec

    async def plan(self, region: Region, context: ReadContext) -> Batch:
        # Refused only now, so that the other scales stay within reach.
        if not self._codec.native and (encoding := self._codec.encoding) not in _IMAGES:
            raise Damaged(
                f"{self.name}: the encoding {brief(encoding)} is not one that arrayfs knows"
            )
        return await super().plan(region, context)


def scale_codec(scale: Mapping[str, Any], dtype: DType, chunk: Shape) -> ScaleCodec:
    encoding, channels = expect(scale.get("encoding"), str, "encoding").lower(), chunk[3]
    fits = {
        "jpeg": dtype == np.uint8 and channels in (1, 3),
        "png": dtype in (np.uint8, np.uint16) and channels <= 4,
        "compressed_segmentation": dtype in (np.uint32, np.uint64),
    }
    block: Shape = ()
    if encoding == "compressed_segmentation":
        key = "compressed_segmentation_block_size"
        block = expect_shape(scale.get(key), key, least=1, rank=3)
        if (size := _padded_voxels(chunk, block) * dtype.itemsize) > limits.CHUNK_BYTES:
            raise TooLarge(
                f"a chunk of whole blocks of {list(block)}, {human_size(size)}, is over the limit "
                f"of {human_size(limits.CHUNK_BYTES)}"
            )
    if not fits.get(encoding, True):
        raise Damaged(f"the encoding {encoding} cannot hold {channels} channels of {dtype}")
    return ScaleCodec(chunk, dtype, encoding, block)


def _padded_voxels(chunk: Shape, block: Shape) -> int:
    return math.prod(size + -size % n for size, n in zip(chunk, (*block, 1), strict=True))


_IMAGES = {"jpeg": images.decode_jpeg, "png": images.decode_png}
