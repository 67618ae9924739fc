"""`data.tif`: an uncompressed picture or stack, as lazy as `data.npy`.

The file is a header, one directory for each page, and then all pixels in C order. Directories
come first because readers walk all of them before they read a pixel.
"""

import math
import struct
from fractions import Fraction

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge
from arrayfs.core.encodings.pictures import as_pages, ascii_unit, wrong_type
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.views.cast import cast

_NAME = "data.tif"
_LONGEST = (1 << 32) - 1
_CLASSIC_BYTES = _LONGEST
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3, "c": 6}
_ASCII, _SHORT, _LONG, _RATIONAL, _LONG8 = 2, 3, 4, 5, 16
_CODES = {_ASCII: "B", _SHORT: "H", _LONG: "I", _RATIONAL: "I", _LONG8: "Q"}
_STRIP_OFFSETS = 273

_Tags = dict[int, tuple[int, list[int]]]


class _Directories(File):
    """All alike but for two offsets, so any part is made on demand."""

    def __init__(self, pages: Array, big: bool) -> None:
        self.name = pages.name
        self._count = pages.shape[0]
        self._page_bytes = math.prod(pages.shape[1:]) * pages.dtype.itemsize
        self._word = word = 8 if big else 4
        tags = _tags(pages, _LONG8 if big else _LONG, self._page_bytes)
        magic = b"II+\0\x08\0\0\0" if big else b"II*\0"
        shared, template = b"", len(tags).to_bytes(8 if big else 2, "little")
        for tag, (kind, values) in sorted(tags.items()):
            value = struct.pack(f"<{len(values)}{_CODES[kind]}", *values)
            if len(value) > word:
                offset = len(magic) + word + len(shared)
                shared += value + bytes(len(value) % 2)
                value = offset.to_bytes(word, "little")
            count = len(values) // 2 if kind == _RATIONAL else len(values)
            template += struct.pack("<HH", tag, kind) + count.to_bytes(word, "little")
            if tag == _STRIP_OFFSETS:
                self._strip_at = len(template)
            template += value.ljust(word, b"\0")
        self._next_at = len(template)
        # Padded so that the pixels are aligned, and can be mapped.
        self._template = np.frombuffer(template + bytes(word + -(len(template) + word) % 16), "u1")
        shared += bytes(-(len(magic) + word + len(shared)) % 16)
        self._start = len(magic) + word + len(shared)
        self.header = magic + self._start.to_bytes(word, "little") + shared
        self.size = self._count * len(self._template)
        self.total = self._start + self.size + self._count * self._page_bytes

    async def read(self, offset: int, size: int) -> Bytes:
        width, stop = len(self._template), min(offset + size, self.size)
        pages = np.arange(offset // width, -(-stop // width), dtype=np.int64)
        rows = np.tile(self._template, (len(pages), 1))
        strips = self._start + self.size + pages * self._page_bytes
        following = np.where(pages + 1 < self._count, self._start + (pages + 1) * width, 0)
        for at, offsets in (self._strip_at, strips), (self._next_at, following):
            rows[:, at : at + self._word] = offsets.astype(f"<u{self._word}")[:, None].view("u1")
        return rows.tobytes()[offset % width :][:size]


def _tags(pages: Array, offset_kind: int, page_bytes: int) -> _Tags:
    _, height, width, samples = pages.shape
    tags: _Tags = {
        256: (_LONG, [width]),
        257: (_LONG, [height]),
        258: (_SHORT, [8 * pages.dtype.itemsize] * samples),
        259: (_SHORT, [1]),  # Uncompressed.
        262: (_SHORT, [1 if samples == 1 else 2]),  # Grey from black, or RGB.
        _STRIP_OFFSETS: (offset_kind, [0]),
        277: (_SHORT, [samples]),
        278: (_LONG, [height]),  # A page is one strip.
        279: (offset_kind, [page_bytes]),
        284: (_SHORT, [1]),  # Colours are interleaved.
        339: (_SHORT, [_SAMPLE_FORMATS[pages.dtype.kind]] * samples),
    }
    if samples == 4:
        tags[338] = _SHORT, [2]  # Alpha that the colours are not multiplied by.
    return tags | _calibration(pages)


def _calibration(pages: Array) -> _Tags:
    """TIFF knows only inches and centimetres, so the unit and the depth go as ImageJ has them."""
    page, down, across, _ = pages.axes
    lines = ["ImageJ=1.11a", f"images={page.size}", f"slices={page.size}"]
    resolutions = [_resolution(across.spacing), _resolution(down.spacing)]
    unit = ascii_unit(across.unit)
    if not (all(resolutions) and down.unit == across.unit):
        resolutions = [[1, 1], [1, 1]]
    elif unit.isascii() and unit.isalpha():
        lines.append(f"unit={unit}")
        if page.spacing and page.unit == across.unit:
            lines.append(f"spacing={page.spacing:.15g}")
    return {
        270: (_ASCII, list("\n".join([*lines, "\0"]).encode())),
        282: (_RATIONAL, resolutions[0]),
        283: (_RATIONAL, resolutions[1]),
        296: (_SHORT, [1]),
    }


def _resolution(spacing: float | None) -> list[int]:
    """Pixels to the unit, as a fraction of 32-bit numbers; empty if there is none."""
    if not spacing or not 1 / _LONGEST < spacing < _LONGEST:
        return []
    ratio = Fraction(min(spacing, 1 / spacing)).limit_denominator(_LONGEST)
    return list(ratio.as_integer_ratio())[:: 1 if spacing > 1 else -1]


async def encode_tiff(array: Array) -> File:
    dtype = np.dtype(np.uint8) if array.dtype == bool else widened(array.dtype)
    if dtype.kind not in _SAMPLE_FORMATS or dtype.char in "gG":
        raise wrong_type(array, _NAME)
    pages = cast(as_pages(array, _NAME, stack=True), dtype)
    if max(pages.shape[1:]) > _LONGEST:
        raise BadRequest(f"{array.name}: a side of {_NAME} must be below 2^32; use slice= first")
    pixels = ArrayFile(pages)
    if pixels.size > _CLASSIC_BYTES or (table := _Directories(pages, False)).total > _CLASSIC_BYTES:
        table = _Directories(pages, True)
    if table.total > limits.FILE_BYTES:
        raise TooLarge(f"{array.name}: {_NAME} is over the limit of 8 EiB; use slice= first")
    return JoinedFile(array.name, [BytesFile(array.name, table.header), table, pixels])


TIFF = Encoding(_NAME, Array, encode_tiff)
