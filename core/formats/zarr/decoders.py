"""From the stored bytes of a chunk to its elements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs import compression
from arrayfs.core.formats.zarr.codecs import Codec, Pipeline
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes, bytes_of

_SHORTEST_ROW_BYTES = 32  # Shorter ones, such as the colours of a pixel, cost more than a copy.


class Decoder(ABC):
    """Decodes chunks of one shape. Its axes are the array's, however the chunk is transposed."""

    shape: tuple[int, ...]
    stored_size: int
    """At most."""
    fixed: bool = False
    """Whether every stored chunk has exactly that size."""
    uncompressed: Layout | None = None

    @abstractmethod
    def decode(self, data: Bytes) -> NDArray[Any]: ...

    def decode_part(self, data: Bytes, inside: Region) -> NDArray[Any]:
        return self.decode(data)[regions.as_index(inside)]

    def decode_into(self, data: Bytes, inside: Region, out: NDArray[Any]) -> bool:
        """False unless it can write straight into place. `out` may then hold anything."""
        return False

    def layout_under(self, codec: str) -> Layout | None:
        """That of a decoded chunk, if `codec` is the only one."""
        return None


class DenseDecoder(Decoder):
    """Elements one after another, then any codecs on those bytes."""

    def __init__(self, layout: Layout, codecs: Sequence[Codec]) -> None:
        self.layout = layout
        self.pipeline = Pipeline(codecs, layout.size)
        self._only_blosc = [codec.name for codec in codecs] == ["blosc"]
        self._in_c_order = list(layout.strides) == sorted(layout.strides, reverse=True)
        self.shape = layout.shape
        self._whole = regions.whole(layout.shape)
        self.stored_size = self.pipeline.stored_size
        self.fixed = self.pipeline.fixed
        self.uncompressed = None if codecs else layout

    def layout_under(self, codec: str) -> Layout | None:
        return self.layout if [each.name for each in self.pipeline.codecs] == [codec] else None

    def decode(self, data: Bytes) -> NDArray[Any]:
        layout = self.layout
        return np.ndarray(self.shape, layout.dtype, self.pipeline.decode(data), 0, layout.strides)

    def decode_part(self, data: Bytes, inside: Region) -> NDArray[Any]:
        layout = self.layout
        if inside == self._whole:
            return self.decode(data)
        if self._only_blosc and data:
            part = compression.unblosc_part(data, layout.size, layout.span(inside))
            if part:
                return layout.view(part[1], inside, part[0])
        return super().decode_part(data, inside)

    def decode_into(self, data: Bytes, inside: Region, out: NDArray[Any]) -> bool:
        layout = self.layout
        if not (self._only_blosc and out.dtype == layout.dtype and inside):
            return False
        if len(inside[-1]) * out.itemsize < _SHORTEST_ROW_BYTES:
            return False
        *strides, last = layout.strides_of(inside)
        # Out of their stored order, rows would have the same blocks decoded again and again.
        in_order = self._in_c_order and last == out.strides[-1] == out.itemsize
        return in_order and compression.unblosc_rows(
            out.view(np.uint8), data, layout.size, layout.span(inside).start, tuple(strides)
        )


class FilterDecoder(Decoder):
    """A v3 codec from array to array. It sees the elements with their axes in `order`."""

    def __init__(
        self, codec: Codec, inner: Decoder, shape: Sequence[int], dtype: DType, order: Sequence[int]
    ) -> None:
        self.inner = inner
        self.order = order
        self.outer = DenseDecoder(Layout.dense(shape, dtype, order), [codec])
        self.shape = tuple(shape)
        self.stored_size = inner.stored_size
        self.fixed = inner.fixed

    def decode(self, data: Bytes) -> NDArray[Any]:
        encoded = self.inner.decode(data)
        if encoded.shape == self.shape:
            encoded = encoded.transpose(self.order)
        flat = np.ascontiguousarray(encoded, little_endian(encoded.dtype))
        return self.outer.decode(bytes_of(flat))


def swap_bytes(width: int) -> Codec:
    """Big-endian storage, for the types that NumPy cannot mark so."""

    def decode(data: Bytes, limit: int) -> Bytes:
        if len(data) % width:
            raise Damaged(f"wrong size: {len(data)} bytes are no whole number of elements")
        return bytes_of(np.frombuffer(data, f"u{width}").byteswap())

    return Codec("bytes", decode, lambda size: size)
