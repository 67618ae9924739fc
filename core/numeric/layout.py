"""Where the elements of an uncompressed block lie among its bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Region, shape_of
from arrayfs.core.runtime.buffers import Bytes


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    dtype: DType
    """As stored, so of either byte order."""
    strides: tuple[int, ...]
    """In bytes; none is negative."""

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType, order: Sequence[int]) -> "Layout":
        """`order` lists the axes from the slowest to the fastest."""
        strides, stride = [0] * len(shape), dtype.itemsize
        for axis in reversed(order):
            strides[axis] = stride
            stride *= shape[axis]
        return cls(tuple(shape), dtype, tuple(strides))

    @property
    def size(self) -> int:
        """In bytes, if it is dense."""
        return math.prod(self.shape) * self.dtype.itemsize

    def span(self, region: Region) -> range:
        """From the first byte of `region` to its last."""
        first = last = 0
        for axis, stride in zip(region, self.strides, strict=True):
            first += axis[0] * stride
            last += axis[-1] * stride
        return range(first, last + self.dtype.itemsize)

    def view(self, data: Bytes, region: Region, offset: int = 0) -> NDArray[Any]:
        """`region`, without a copy, of `data`: the block's bytes from `offset` on."""
        start, strides = self.span(region).start - offset, self.strides_of(region)
        return np.ndarray(shape_of(region), self.dtype, data, start, strides)

    def strides_of(self, region: Region) -> list[int]:
        return [
            axis.step * stride if len(axis) > 1 else 0
            for axis, stride in zip(region, self.strides, strict=True)
        ]

    def contiguous_cell(self, most: int) -> tuple[int, ...]:
        """The largest shape that is one run of at most `most` bytes, or of one element."""
        return tuple(
            max(1, min(size, most // stride)) if stride else size
            for size, stride in zip(self.shape, self.strides, strict=True)
        )
