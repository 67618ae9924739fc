"""Putting a decoded chunk in its place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.limits import RANK, KiB
from arrayfs.core.native import new_copy
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes, allocate, bytes_of

_WORTHWHILE_BYTES = 16 * KiB


def place(out: NDArray[Any], values: NDArray[Any]) -> None:
    """`out[...] = values`, for arrays that share no memory."""
    if is_worth_native(out, values) and out.dtype == values.dtype and not out.dtype.hasobject:
        new_copy(out.itemsize).deliver(np.broadcast_to(values, out.shape), out)
    else:
        out[...] = values


def is_worth_native(out: NDArray[Any], values: NDArray[Any]) -> bool:
    """For a few values, NumPy is quicker than letting go of the GIL."""
    return out.nbytes >= _WORTHWHILE_BYTES and values.ndim <= out.ndim <= RANK


def laid_out(chunk: NDArray[Any], layout: Layout) -> Bytes:
    """The bytes of `chunk` in a dense `layout`. Its own, if it lies so already."""
    if chunk.dtype == layout.dtype and chunk.strides == layout.strides and chunk.flags.c_contiguous:
        return bytes_of(chunk)
    data = allocate(layout.size).data
    place(np.ndarray(layout.shape, layout.dtype, data, strides=layout.strides), chunk)
    return data
