"""Decompressors that never make more bytes than the caller expects.

Each takes the stored bytes and a `limit`, and raises Damaged with the cause. They release the GIL.
"""

import bz2
import lzma
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.native import undo_step
from arrayfs.core.runtime.buffers import Bytes, allocate

# For the modules that read Zstandard as a stream.
if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_TRUSTED_BYTES = 64 * MiB
_TRUSTED_GROWTH = 20
_PART_BYTES = 1 * MiB


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: Any, max_length: int, /) -> bytes: ...


def gunzip(data: Bytes, limit: int) -> Bytes:
    return undo_step(("gzip", 0, limit), data)


def unzlib(data: Bytes, limit: int) -> Bytes:
    return undo_step(("zlib", 0, limit), data)


def unzstd(data: Bytes, limit: int) -> Bytes:
    return undo_step(("zstd", 0, limit), data)


def unlz4(data: Bytes, limit: int) -> Bytes:
    """numcodecs' form: a 4-byte length, then one bare block."""
    return undo_step(("lz4", 0, limit), data)


def unblosc(data: Bytes, limit: int) -> Bytes:
    return undo_step(("blosc", 0, limit), data)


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


def unbrotli(data: Bytes, limit: int) -> Bytes:
    import cramjam

    out = allocate(limit)
    try:
        size = cramjam.brotli.decompress_into(data, out.data)
    except cramjam.DecompressionError as error:
        raise Damaged(f"the brotli data is damaged, truncated or too long: {error}") from error
    return out[:size].tobytes()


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
        except (lzma.LZMAError, OSError, EOFError) as error:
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


NATIVE = frozenset(("blosc", "gzip", "lz4", "zlib", "zstd"))
"""Those that the native decoder has too."""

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
