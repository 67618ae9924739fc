"""`data.png`: grey, RGB or RGBA, of 8 or 16 bits, or black and white.

Written here because no library encodes a band at a time, and Pillow lacks 16-bit colour.
"""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.encodings.banded import BandedFile, too_large
from arrayfs.core.encodings.pictures import as_pages
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import integer_bounds, kind_of, widened
from arrayfs.core.views.cast import cast

_NAME = "data.png"
_DEPTHS = {"bool": 1, "uint8": 8, "uint16": 16}
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_BAND_BYTES = 1 * MiB
_SUBTRACT_LEFT = 1  # The one filter that needs no other row.
_ZLIB_HEADER = b"\x78\x01"


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)


class _Encoder:
    """Each band is compressed alone, and all together make one zlib stream."""

    def __init__(self, pages: Array) -> None:
        _, height, width, self._samples = pages.shape
        self._row = width * self._samples
        self._end = height * self._row
        self._checksums = {0: zlib.adler32(b"")}  # Of all that comes before an element.
        kind = _DEPTHS[pages.dtype.name], _COLOUR_TYPES[self._samples]
        header = struct.pack(">IIBB3x", width, height, *kind)
        self._opening = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", header)

    def __call__(self, values: NDArray[Any], first: int) -> bytes:
        lines, stop = self._filtered(values.reshape(-1, self._row)), first + len(values)
        self._checksums[stop] = zlib.adler32(lines, self._checksums[first])
        compressor = zlib.compressobj(1, wbits=-15)
        data = (b"" if first else _ZLIB_HEADER) + compressor.compress(lines)
        if stop < self._end:
            band = _chunk(b"IDAT", data + compressor.flush(zlib.Z_SYNC_FLUSH))
        else:
            data += compressor.flush() + self._checksums[stop].to_bytes(4)
            band = _chunk(b"IDAT", data) + _chunk(b"IEND", b"")
        return band if first else self._opening + band

    def _filtered(self, rows: NDArray[Any]) -> memoryview:
        pixel = self._samples * rows.itemsize
        if rows.dtype == bool:
            rows = np.packbits(rows, axis=1)
        rows = rows.astype(rows.dtype.newbyteorder(">"), copy=False).view(np.uint8)
        lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
        lines[:, 0] = _SUBTRACT_LEFT
        lines[:, 1:] = rows
        lines[:, 1 + pixel :] -= rows[:, :-pixel]
        return lines.reshape(-1).data


def _wrong_type(array: Array) -> BadRequest:
    kind = kind_of(array.dtype)
    high = min(integer_bounds(array.dtype)[1], 255) if kind in "iu" else 1
    mend = f"window=0,{high}" if kind in "biuf" else "cast=float64/window=0,1"
    return BadRequest(
        f"{array.name}: {_NAME} holds uint8, uint16 or one channel of bool, not {array.dtype}; "
        f"say which values are black and white, as with {mend}/{_NAME}"
    )


async def encode_png(array: Array) -> File:
    pages, dtype = as_pages(array, _NAME, stack=False), widened(array.dtype)
    if dtype.name not in _DEPTHS or (dtype.kind == "b" and pages.shape[3] > 1):
        raise _wrong_type(array)
    pages, row = cast(pages, dtype), pages.shape[2] * pages.shape[3]
    if row * dtype.itemsize > limits.PNG_ROW_BYTES:
        raise too_large(array, _NAME, f"{human_size(limits.PNG_ROW_BYTES)} in a row")
    rows = max(1, _BAND_BYTES // (row * dtype.itemsize))
    if pages.shape[1] > limits.ENCODED_BYTES:  # Its header could not hold the height.
        raise too_large(array, _NAME, human_size(limits.ENCODED_BYTES))
    return await BandedFile.of(pages, _NAME, rows * row, _Encoder(pages))


PNG = Encoding(_NAME, Array, encode_png)
