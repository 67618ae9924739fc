"""Decompressors that never make more bytes than the caller expects.

Each takes the stored bytes and a `limit`, and raises Damaged with the cause. They release the GIL.
"""

import bz2
import functools
import lzma
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from isal import igzip_lib
from numcodecs import blosc, lz4
from numcodecs import zstd as numcodecs_zstd
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.native import address_in, decode_blosc
from arrayfs.core.runtime.buffers import Bytes, allocate

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

blosc.use_threads = False  # We decode many chunks at once instead.

_TRUSTED_BYTES = 64 * MiB
_TRUSTED_GROWTH = 20
_PART_BYTES = 1 * MiB
_BLOSC_HEADER = struct.Struct("<BBBBIII")
_BLOSC_UNCOMPRESSED = 0x2
_STREAM_ERRORS: tuple[Any, ...] = (
    igzip_lib.IsalError,
    lzma.LZMAError,
    zstd.ZstdError,
    OSError,
    EOFError,
)


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: Any, max_length: int, /) -> bytes: ...


def gunzip(data: Bytes, limit: int) -> Bytes:
    return _stream("gzip", lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP), data, limit)


def unzlib(data: Bytes, limit: int) -> Bytes:
    return _stream("zlib", lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB), data, limit)


def unbz2(data: Bytes, limit: int) -> Bytes:
    return _stream("bzip2", bz2.BZ2Decompressor, data, limit)


def unlzma(data: Bytes, limit: int, raw_filters: Sequence[Any] | None = None) -> Bytes:
    """xz or the older lzma format; with `raw_filters`, a stream that has no header."""

    def start() -> _Decompressor:
        if raw_filters is None:
            return lzma.LZMADecompressor()
        try:
            return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=raw_filters)
        except (ValueError, TypeError, OverflowError) as error:
            raise Damaged(f"bad lzma filters: {error}") from error

    return _stream("lzma", start, data, limit)


def unzstd(data: Bytes, limit: int) -> Bytes:
    try:
        stated = zstd.get_frame_info(data).decompressed_size
        single = zstd.get_frame_size(data) == len(data)
    except zstd.ZstdError:
        stated, single = None, False
    if stated and single:
        return _into("zstd", numcodecs_zstd.decompress, data, stated, limit)
    return _stream("zstd", zstd.ZstdDecompressor, data, limit)


def unbrotli(data: Bytes, limit: int) -> Bytes:
    import cramjam

    out = allocate(limit)
    try:
        size = cramjam.brotli.decompress_into(data, out.data)
    except cramjam.DecompressionError as error:
        raise Damaged(f"the brotli data is damaged, truncated or too long: {error}") from error
    return out[:size].tobytes()


def unlz4(data: Bytes, limit: int) -> Bytes:
    """numcodecs' form: a 4-byte length, then one bare block."""
    if len(data) <= 4:
        raise Damaged("the lz4 block is truncated")
    return _into("lz4", lz4.decompress, data, int.from_bytes(data[:4], "little"), limit)


def unblosc(data: Bytes, limit: int) -> Bytes:
    _, size, _, stored = _blosc_header(data)
    return _into("blosc", _decompress_blosc, data[:stored], size, limit)


def unblosc_rows(
    out: NDArray[np.uint8], data: Bytes, size: int, first: int, strides: tuple[int, ...]
) -> bool:
    """Fill the rows of `out` from a frame of `size` bytes, in which they start at `first`.

    `strides` has all axes but the last. False if the frame is damaged or of a rare kind.
    """
    return decode_blosc(out, data, size, first, strides, _blosc_decompressors())


def _decompress_blosc(data: Bytes, out: NDArray[np.uint8]) -> None:
    if not (len(out) and unblosc_rows(out, data, len(out), 0, ())):
        blosc.decompress(data, out)


@functools.cache
def _blosc_decompressors() -> tuple[int, int]:
    """The addresses of the LZ4 and Zstandard that numcodecs brings; 0 if it hides one."""
    path = blosc.__file__
    return address_in(path, "LZ4_decompress_safe"), address_in(path, "ZSTD_decompress")


def unblosc_part(data: Bytes, size: int, wanted: range) -> tuple[int, Bytes] | None:
    """Decode only the blocks that hold `wanted`, of a frame of `size` bytes.

    Gives their offset and bytes, or None if the whole frame should be decoded instead.
    """
    flags, stated, block, stored = _blosc_header(data)
    if stated != size or flags & _BLOSC_UNCOMPRESSED or not 0 < block < size:
        return None
    count = -(-size // block)
    # A short last block cannot be the only one of a frame.
    first = min(wanted.start // block, size // block - 1)
    last = -(-wanted.stop // block)
    table_end = _BLOSC_HEADER.size + 4 * count
    if 2 * (last - first) > count or stored < table_end:
        return None
    starts = np.frombuffer(data, "<u4", count, _BLOSC_HEADER.size).astype(np.int64)
    if starts.min() < table_end or starts.max() >= stored:
        return None
    # Blocks are stored in the order in which the writer's threads finished them.
    chosen = starts[first:last]
    low, high = int(chosen.min()), int(starts[starts > chosen.max()].min(initial=stored))
    head = _BLOSC_HEADER.size + 4 * len(chosen)
    decoded = min(last * block, size) - first * block
    frame = allocate(head + high - low).data
    frame[:head] = (
        bytes(data[:4])
        + struct.pack("<III", decoded, block, len(frame))
        + (chosen - low + head).astype("<u4").tobytes()
    )
    frame[head:] = data[low:high]
    return first * block, _into("blosc", blosc.decompress, frame, decoded, decoded)


def _blosc_header(data: Bytes) -> tuple[int, int, int, int]:
    """Flags, decoded size, block size and stored size. Spare bytes may follow a frame."""
    if len(data) < _BLOSC_HEADER.size:
        raise Damaged(f"the blosc frame is truncated: {len(data)} bytes cannot hold its header")
    _, _, flags, _, size, block, stored = _BLOSC_HEADER.unpack_from(data)
    if stored > len(data):
        raise Damaged(f"the blosc frame is truncated: it has {len(data)} of {stored} bytes")
    if stored < _BLOSC_HEADER.size:
        raise Damaged("the blosc header is damaged")
    return flags, size, block, stored


def _into(
    name: str, decompress: Callable[[Bytes, Any], object], data: Bytes, size: int, limit: int
) -> Bytes:
    if size > limit:
        raise Damaged(f"wrong size: the {name} data holds {size} bytes where {limit} are expected")
    out = allocate(size)
    try:
        decompress(data, out)
    except (RuntimeError, ValueError) as error:
        raise Damaged(f"the {name} data is damaged or truncated: {error}") from error
    return out.data


def _stream(name: str, start: Callable[[], _Decompressor], data: Bytes, limit: int) -> Bytes:
    """Decode one stream, or several in a row. Zeros after the last are padding."""
    parts: list[bytes] = []
    size, plausible = 0, max(_TRUSTED_BYTES, _TRUSTED_GROWTH * len(data))
    for part in _parts(name, start, data, limit, plausible):
        size += len(part)
        if size > plausible:
            parts.clear()  # It may be a bomb, so find its end before giving it memory.
        else:
            parts.append(part)
    return b"".join(parts if size <= plausible else _parts(name, start, data, limit, size + 1))


def _parts(
    name: str, start: Callable[[], _Decompressor], data: Bytes, limit: int, at_once: int
) -> Iterator[bytes]:
    """Past the first `at_once` bytes, the parts are small."""
    decompressor, size, fed = start(), 0, data
    while True:
        most = min(limit + 1 - size, max(at_once - size, _PART_BYTES), sys.maxsize)
        try:
            part = decompressor.decompress(fed, most)
        except _STREAM_ERRORS as error:
            raise Damaged(f"the {name} data is damaged: {error}") from error
        size += len(part)
        if size > limit:
            raise Damaged(f"wrong size: the {name} data holds more than {limit} bytes")
        yield part
        if decompressor.eof:
            fed = decompressor.unused_data
            if not fed.strip(b"\0"):
                return
            decompressor = start()
        elif len(part) < most:
            raise Damaged(f"the {name} data is {'truncated' if data else 'empty'}")
        else:
            fed = b""


DECOMPRESSORS: dict[str, Callable[[Bytes, int], Bytes]] = {
    "blosc": unblosc,
    "brotli": unbrotli,
    "bz2": unbz2,
    "gzip": gunzip,
    "lz4": unlz4,
    "lzma": unlzma,
    "zlib": unzlib,
    "zstd": unzstd,
}
