"""Chunks stored as pictures. Writers differ on width and height; only the pixel count is fixed."""

import io
import math
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.runtime.buffers import Bytes

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = struct.Struct(">IIBBxxB")
_PNG_CHANNELS = {0: 1, 4: 2, 2: 3, 6: 4}
_PNG_PALETTE = 3
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_jpeg(data: Bytes, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    import simplejpeg

    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        _check_size("jpeg", width, height, 1 if colours == "Gray" else 3, shape)
        # Unless it is strict, libjpeg paints what it cannot read grey.
        pixels = simplejpeg.decode_jpeg(data, "GRAY" if shape[3] == 1 else "RGB", strict=True)
    except (ValueError, KeyError) as error:
        raise Damaged(f"the jpeg data is damaged or truncated: {error}") from error
    return _as_chunk(pixels, shape)


def decode_png(data: Bytes, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    from PIL import Image

    header, compressed = _split_png(data)
    width, height, depth, colours, interlaced = _PNG_HEADER.unpack(header)
    channels = shape[3]
    stored = channels if colours == _PNG_PALETTE else _PNG_CHANNELS.get(colours, 0)
    _check_size("png", width, height, stored, shape)
    if max(depth, 8) != 8 * dtype.itemsize:
        raise Damaged(f"the png has {depth} bits a sample where the volume is {dtype}")

    def unfilter(mode: str, samples: str) -> NDArray[Any]:
        image = Image.frombytes(mode, (width, height), compressed, "zip", samples, interlaced)
        return np.asarray(image)

    try:
        if depth < 8 or colours == _PNG_PALETTE:  # As an optimiser leaves it.
            with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
                pixels = np.asarray(image.convert(_MODES[channels]))
        elif mode := _MODES.get(channels * dtype.itemsize):
            # Pillow has no 16-bit colour, but filtering depends only on the bytes in a pixel.
            pixels = unfilter(mode, mode).view(dtype.newbyteorder(">"))
        else:
            mode = _MODES[channels]  # Pillow keeps the high bytes, or in the other order the low.
            high, low = unfilter(mode, f"{mode};16B"), unfilter(mode, f"{mode};16L")
            pixels = high.astype(dtype) << 8 | low
    except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise Damaged(f"the png data is damaged or truncated: {error}") from error
    return _as_chunk(pixels, shape)


def _split_png(data: Bytes) -> tuple[bytes, bytes]:
    """The header and the compressed rows. Pillow would not check the checksum of those."""
    if data[: len(_PNG_MAGIC)] != _PNG_MAGIC:
        raise Damaged("it is not a png image")
    rest, header, rows = memoryview(data)[len(_PNG_MAGIC) :], b"", bytearray()
    while (kind := bytes(rest[4:8])) != b"IEND":
        end = 8 + int.from_bytes(rest[:4])
        if len(rest) < end + 4:
            raise Damaged("the png data is truncated")
        if zlib.crc32(rest[4:end]) != int.from_bytes(rest[end : end + 4]):
            raise Damaged("a png checksum does not match")
        if kind == b"IDAT":
            rows += rest[8:end]
        elif kind == b"IHDR":
            if header:
                raise Damaged("the png has two headers")
            header = bytes(rest[8:end])
        rest = rest[end + 4 :]
    if len(header) != _PNG_HEADER.size:
        raise Damaged("the png has no header")
    return header, bytes(rows)


def _check_size(kind: str, width: int, height: int, channels: int, shape: tuple[int, ...]) -> None:
    if (width * height, channels) != (math.prod(shape[:3]), shape[3]):
        raise Damaged(
            f"wrong size: the {kind} has {width} by {height} pixels of {channels} channels, for "
            f"a chunk of {list(shape)}"
        )


def _as_chunk(pixels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    x, y, z, channels = shape
    return pixels.reshape(z, y, x, channels).transpose(2, 1, 0, 3)
