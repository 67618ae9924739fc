"""Arrays in the pool of buffers that `core/native/base/blob.h` describes.

A buffer's space is reused only after its last view has gone, so a thread that outlives a
cancelled read cannot write into another read's data.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.native._native import pool_allocate

Bytes: TypeAlias = bytes | memoryview
"""Flat bytes. Those that come from a cache are shared, and must not be written to."""


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` bytes of any content. Safe in any thread."""
    return np.frombuffer(pool_allocate(size), np.uint8)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `numpy.empty`, from the pool."""
    if dtype.hasobject:  # Stale bytes would be taken for pointers.
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize))


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The bytes of a C-contiguous array of any type, without a copy."""
    return array.reshape(-1).view(np.uint8).data
