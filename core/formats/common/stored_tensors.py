"""Tensors that lie uncompressed in a file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.limits import KiB
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.model.tensor import Checksum, dtype_named
from arrayfs.core.numeric.dtypes import is_ml
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.views.elementwise import Elementwise

_SMALL_BYTES = 64 * KiB


class StoredBytes(File):
    """A part of a file. A read that happens to cover all of it checks its `checksum`."""

    def __init__(
        self, engine: Engine, file: File, part: range, checksum: Checksum | None = None
    ) -> None:
        self.name = file.name
        self.size = len(part)
        self._engine = engine
        self._checksum = checksum
        # Small tensors share the pages of their file, rather than cost a request each.
        self._small = len(part) <= _SMALL_BYTES
        self.file = file if self._small else file.section(part.start, part.stop)
        self._start = part.start if self._small else 0

    async def read(self, offset: int, size: int) -> Bytes:
        return await self.read_planned(offset, size)

    async def read_planned(self, offset: int, size: int, *, keep: bool = True) -> Bytes:
        if self._small:
            data = await self.file.read_planned(self._start, self.size)
        else:
            data = await self.file.read_planned(offset, size, keep=keep)
        if (checksum := self._checksum) and len(data) == self.size:
            update = checksum.algorithm.update
            checksum.check(await self._engine.compute(lambda: update(data, 0), len(data) // 8))
        return memoryview(data)[offset : offset + size] if self._small else data


def stored_array(
    engine: Engine,
    subject: str,
    format: str,
    file: File,
    dtype_name: str,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    big_endian: bool = False,
) -> Array:
    """`strides` count elements; without them the order is C's."""
    dtype = stored = dtype_named(dtype_name)
    if big_endian and dtype.itemsize > 1:
        # NumPy cannot mark a byte order on ml_dtypes' types.
        stored = np.dtype(f">u{dtype.itemsize}") if is_ml(dtype) else dtype.newbyteorder(">")
    layout = Layout.dense(shape, stored, range(len(shape)))
    if strides is not None:
        layout = dataclasses.replace(layout, strides=tuple(n * dtype.itemsize for n in strides))
    return reinterpret(StridedArray(engine, subject, format, file, layout), dtype_name)


def reinterpret(array: Array, dtype_name: str) -> Array:
    """The same bits as another type of the same width."""
    dtype = dtype_named(dtype_name)
    return array if array.dtype == dtype else Elementwise(array, dtype, _copy_bits)


def _copy_bits(values: NDArray[Any], out: NDArray[Any]) -> None:
    out.view(values.dtype)[...] = values
