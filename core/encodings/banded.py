"""A file whose size is known only once it is encoded.

It is encoded in bands, each from a run of the array's elements. Only their sizes and checksums
are kept for good: a band that has left the cache is encoded again, so memory stays bounded.
"""

import bisect
import math
import zlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, TooLarge, naming
from arrayfs.core.base.limits import human_size
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.numeric import regions
from arrayfs.core.runtime.buffers import Bytes

Encoder = Callable[[NDArray[Any], int], bytes]
"""Given flat elements and the number of the first. It runs in a thread, at first in order."""


class BandedFile(File):
    def __init__(self, array: Array, elements: int, encode: Encoder) -> None:
        """Use `of`, which finds the size."""
        self.name = array.name
        self._array = array
        self._source = None if array.dtype.hasobject else ArrayFile(array)
        self._count = math.prod(array.shape)
        self._elements = elements
        self._band_bytes = elements * array.dtype.itemsize
        self._encode = encode
        self._starts = [0]
        self._checksums: list[int] = []

    @classmethod
    async def of(cls, array: Array, file: str, elements: int, encode: Encoder) -> File:
        """`file`, in bands of so many `elements`."""
        self = cls(array, elements, encode)
        if self._count * array.dtype.itemsize > limits.ENCODED_BYTES:
            raise too_large(array, file, human_size(limits.ENCODED_BYTES))
        if self._count:
            array.cost(regions.whole(array.shape)).check(array.name)
        with closing(await self.open()):
            for number in range(-(-self._count // elements)):
                band = await self._band(number)
                self._starts.append(self._starts[-1] + len(band))
                self._checksums.append(zlib.crc32(band))
        self.size = self._starts[-1]
        return self

    async def open(self) -> File:
        if self._source:
            await self._source.open()
        return self

    def close(self) -> None:
        if self._source:
            self._source.close()

    async def read(self, offset: int, size: int) -> Bytes:
        parts, stop = [], min(offset + size, self.size)
        while offset < stop:
            number = bisect.bisect_right(self._starts, offset) - 1
            start = self._starts[number]
            parts.append(memoryview(await self._band(number))[offset - start : stop - start])
            offset = self._starts[number + 1]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def _band(self, number: int) -> bytes:
        make = partial(self._make, number)
        return await self._array.engine.cached(("band", *self.id, number), make, len)

    async def _values(self, number: int) -> NDArray[Any]:
        array, first = self._array, number * self._elements
        if self._source:
            data = await self._source.read(number * self._band_bytes, self._band_bytes)
            return np.frombuffer(data, array.dtype)
        parts, stop = [], min(self._count, first + self._elements)
        for box in regions.c_order_boxes(array.shape, first, stop):
            parts.append(np.empty(regions.shape_of(box), array.dtype))
            await array.read(box, parts[-1])
        return np.concatenate(parts, axis=None)

    async def _make(self, number: int) -> bytes:
        values = await self._values(number)
        work = partial(self._encode, values, number * self._elements)
        with naming(self.name):
            band = await self._array.engine.compute(work, 4 * values.nbytes)
        if number < len(self._checksums):
            size = self._starts[number + 1] - self._starts[number]
            if (len(band), zlib.crc32(band)) != (size, self._checksums[number]):
                raise Changed(f"{self.name}: it has changed since the file's size was found")
        return band


def too_large(array: Array, file: str, limit: str) -> TooLarge:
    return TooLarge(
        f"{array.name}: {file} is encoded whole to find its size, and this array is over the "
        f"limit of {limit} for that; use slice= or downsample= first"
    )
