"""Putting a decoded chunk in its place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.limits import KiB
from arrayfs.core.native import copy_rows
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes, allocate, bytes_of

_SHORT_ROWS = range(32, KiB + 1)  # On longer ones the processor fetches ahead by itself.
_WORTHWHILE_BYTES = 64 * KiB


def place(out: NDArray[Any], values: NDArray[Any]) -> None:
    """`out[...] = values`, for arrays that share no memory."""
    if (
        out.nbytes >= _WORTHWHILE_BYTES
        and out.dtype == values.dtype
        and not out.dtype.hasobject
        and have_dense_rows(out, values)
        and out.shape[-1] * out.itemsize in _SHORT_ROWS
    ):
        copy_rows(out.view(np.uint8), values.view(np.uint8))
    else:
        out[...] = values


def have_dense_rows(out: NDArray[Any], values: NDArray[Any]) -> bool:
    """Whether the two are of one shape, and each has the elements of its last axis side by side.

    Not if that axis has one element: NumPy may then give C another stride than it gives Python.
    """
    return (
        out.shape == values.shape
        and out.size > 1
        and out.shape[-1] > 1
        and (out.strides[-1], values.strides[-1]) == (out.itemsize, values.itemsize)
    )


def laid_out(chunk: NDArray[Any], layout: Layout) -> Bytes:
    """The bytes of `chunk` in a dense `layout`. Its own, if it lies so already."""
    if chunk.dtype == layout.dtype and chunk.strides == layout.strides and chunk.flags.c_contiguous:
        return bytes_of(chunk)
    data = allocate(layout.size).data
    place(np.ndarray(layout.shape, layout.dtype, data, strides=layout.strides), chunk)
    return data
