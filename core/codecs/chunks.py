"""Specs that say how the stored bytes of a chunk become its elements.

Each is a frozen dataclass of plain data, so it can be pickled or named in a cache key. The usual
ones are decoded by native code, and the rare ones in Python.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.codecs.decoders import dense_decoder
from arrayfs.core.codecs.specs import Codec, Pipeline
from arrayfs.core.native import Decoder
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes, bytes_of

Shape: TypeAlias = tuple[int, ...]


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

    @cached_property
    def native(self) -> Decoder | None:
        """None for a rare codec, which only `decode` can read."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "native"}

    def layout_under(self, *codecs: str) -> Layout | None:
        """The layout of a decoded chunk, if just these codecs are applied to its bytes."""
        return None

    @abstractmethod
    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        """The chunk, at least as far as `extent`."""


def decode_natively(decoder: Decoder, dtype: DType, data: Bytes, extent: Shape) -> NDArray[Any]:
    """The values have the machine's byte order, whichever `dtype` has."""
    values, shape, strides = decoder.decode(data, extent)
    return np.ndarray(shape, little_endian(dtype), values, 0, strides)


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
    def native(self) -> Decoder | None:
        return dense_decoder(self.layout, self.pipeline)

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        layout = self.layout
        if self.native:
            return decode_natively(self.native, layout.dtype, data, self.shape)
        return np.ndarray(self.shape, layout.dtype, self.pipeline.decode(data), 0, layout.strides)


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
