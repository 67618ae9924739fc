"""Specs that say how the stored bytes of a chunk become its elements.

Each is a frozen dataclass of plain data, so it can be pickled, named in a cache key, or matched by
an executor that has its own way to decode it. Its methods are the way to decode it in Python.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import trace
from arrayfs.core.codecs.compression import unblosc_part, unblosc_rows
from arrayfs.core.codecs.specs import Codec, Pipeline
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import little_endian
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import place
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes, bytes_of

Shape: TypeAlias = tuple[int, ...]
_SHORTEST_ROW_BYTES = 32  # Shorter ones, such as the colours of a pixel, cost more than a copy.


class ChunkCodec(ABC):
    """Its axes are the array's, however a chunk is transposed. Its methods run in threads.

    `extent` is the shape of the part of a chunk that lies within the array.
    """

    shape: Shape

    @property
    def stored_size(self) -> int:
        """The most bytes of a stored chunk, if that can be far more than the decoded one."""
        return 0

    @property
    def working_size(self) -> int:
        """The memory that decoding takes, if that is more than the decoded chunk."""
        return 0

    @property
    def fixed(self) -> bool:
        """Whether every stored chunk has exactly `stored_size` bytes."""
        return False

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:32]

    def layout_under(self, *codecs: str) -> Layout | None:
        """The layout of a decoded chunk, if just these codecs are applied to its bytes."""
        return None

    @abstractmethod
    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        """The chunk, at least as far as `extent`."""

    def decode_part(self, data: Bytes, extent: Shape, inside: Region) -> NDArray[Any]:
        """`inside` of the chunk. A codec that can skip the rest overrides this."""
        return self.decode(data, extent)[regions.as_index(inside)]

    def decode_into(self, data: Bytes, extent: Shape, inside: Region, out: NDArray[Any]) -> None:
        """`decode_part`, into `out`. A codec that can write straight into place overrides this."""
        values = self.decode_part(data, extent, inside)
        with trace.step("assemble"):
            place(out, values)


@dataclass(frozen=True)
class DenseCodec(ChunkCodec):
    """Elements one after another, then any codecs on those bytes."""

    shape: Shape
    layout: Layout
    pipeline: Pipeline

    @classmethod
    def of(cls, layout: Layout, codecs: Sequence[Codec]) -> "DenseCodec":
        return cls(layout.shape, layout, Pipeline(codecs, layout.size))

    @property
    def stored_size(self) -> int:
        return self.pipeline.stored_size

    @property
    def fixed(self) -> bool:
        return self.pipeline.fixed

    def layout_under(self, *codecs: str) -> Layout | None:
        return self.layout if self._names == codecs else None

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(codec.name for codec in self.pipeline.codecs)

    @cached_property
    def _is_c_order(self) -> bool:
        return list(self.layout.strides) == sorted(self.layout.strides, reverse=True)

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        layout = self.layout
        return np.ndarray(self.shape, layout.dtype, self.pipeline.decode(data), 0, layout.strides)

    def decode_part(self, data: Bytes, extent: Shape, inside: Region) -> NDArray[Any]:
        if regions.shape_of(inside) == self.shape:
            return self.decode(data, extent)
        layout = self.layout_under("blosc")
        if layout and data and (part := unblosc_part(data, layout.size, layout.span(inside))):
            return layout.view(part[1], inside, part[0])
        return super().decode_part(data, extent, inside)

    def decode_into(self, data: Bytes, extent: Shape, inside: Region, out: NDArray[Any]) -> None:
        if not self.decode_in_place(data, inside, out):
            super().decode_into(data, extent, inside, out)

    def decode_in_place(self, data: Bytes, inside: Region, out: NDArray[Any]) -> bool:
        """False unless Blosc can write straight into `out`, which may then hold anything."""
        layout = self.layout_under("blosc")
        if not (layout and inside and out.dtype == layout.dtype):
            return False
        if len(inside[-1]) * out.itemsize < _SHORTEST_ROW_BYTES:
            return False
        *strides, last = layout.strides_of(inside)
        # Out of their stored order, rows would have the same blocks decoded again and again.
        in_order = self._is_c_order and last == out.strides[-1] == out.itemsize
        return in_order and unblosc_rows(
            out.view(np.uint8), data, layout.size, layout.span(inside).start, tuple(strides)
        )


@dataclass(frozen=True)
class FilterCodec(ChunkCodec):
    """The one filter of `outer` turns the chunk into another array, which `inner` stores."""

    shape: Shape
    outer: DenseCodec
    inner: ChunkCodec
    order: Shape
    """The order of axes in which the filter sees the elements."""

    @property
    def stored_size(self) -> int:
        return self.inner.stored_size

    @property
    def fixed(self) -> bool:
        return self.inner.fixed

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        encoded = self.inner.decode(data, self.inner.shape)
        if encoded.shape == self.shape:
            encoded = encoded.transpose(self.order)
        flat = np.ascontiguousarray(encoded, little_endian(encoded.dtype))
        return self.outer.decode(bytes_of(flat), extent)
