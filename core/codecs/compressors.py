"""Compressors. Each takes the bytes and a format's settings for it, and releases the GIL."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from isal import isal_zlib
from numcodecs import blosc, lz4, zstd

from arrayfs.core.base.errors import ReadOnly, brief
from arrayfs.core.runtime.buffers import Bytes

Settings = Mapping[str, Any]
Encode = Callable[[Bytes], Bytes]

blosc.use_threads = False  # We encode many chunks at once instead.

_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_GZIP_WINDOW, _ZLIB_WINDOW = 31, 15


def compressor(name: str, settings: Settings, itemsize: int) -> Encode:
    """`name` and `settings` are those of numcodecs. Raises ReadOnly if they cannot be used."""
    encode = partial(COMPRESSORS[name], {"typesize": itemsize, **settings})
    try:
        encode(bytes(16))
    except (TypeError, ValueError, KeyError, OverflowError, RuntimeError, zlib.error) as error:
        raise ReadOnly(f"{name} cannot compress with the settings {brief(settings)}") from error
    return encode


def _deflate(window: int, settings: Settings, data: Bytes) -> Bytes:
    level = settings.get("level", 1)
    if 1 <= level <= isal_zlib.ISAL_BEST_COMPRESSION:  # Several times as fast.
        return isal_zlib.compress(data, level, window)
    return zlib.compress(data, level, window)


def _blosc(settings: Settings, data: Bytes) -> Bytes:
    shuffle = settings.get("shuffle", 1)
    compressed: bytes = blosc.compress(
        data,
        str(settings.get("cname", "lz4")).encode(),
        settings.get("clevel", 5),
        _SHUFFLES.get(shuffle, shuffle),
        settings.get("blocksize") or 0,
        settings["typesize"] or 1,
    )
    return compressed


def _lzma(settings: Settings, data: Bytes) -> Bytes:
    options = {key: settings[key] for key in ("check", "preset", "filters") if key in settings}
    try:
        return lzma.compress(data, settings.get("format", lzma.FORMAT_XZ), **options)
    except lzma.LZMAError as error:
        raise ValueError(error) from error


COMPRESSORS: dict[str, Callable[[Settings, Bytes], Bytes]] = {
    "blosc": _blosc,
    "bz2": lambda settings, data: bz2.compress(data, settings.get("level", 1)),
    "gzip": partial(_deflate, _GZIP_WINDOW),
    "lz4": lambda settings, data: lz4.compress(data, settings.get("acceleration", 1)),
    "lzma": _lzma,
    "zlib": partial(_deflate, _ZLIB_WINDOW),
    "zstd": lambda settings, data: zstd.compress(
        data, settings.get("level", 0), bool(settings.get("checksum"))
    ),
}
