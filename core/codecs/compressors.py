"""Compressors. Each takes the bytes and a format's settings for it, and releases the GIL."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from isal import isal_zlib
from numcodecs import lz4

from arrayfs.core.base.errors import ReadOnly, brief
from arrayfs.core.native import compress_blosc, compress_zstd
from arrayfs.core.runtime.buffers import Bytes

Settings = Mapping[str, Any]
Encode = Callable[[Bytes], Bytes]

_SHUFFLES: Mapping[Any, Any] = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_AUTOMATIC_SHUFFLE = -1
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
    shuffle, width = settings.get("shuffle", 1), settings["typesize"] or 1
    if shuffle == _AUTOMATIC_SHUFFLE:
        shuffle = "bitshuffle" if width == 1 else "shuffle"
    return compress_blosc(
        data,
        str(settings.get("cname", "lz4")),
        settings.get("clevel", 5),
        _SHUFFLES.get(shuffle, shuffle),
        settings.get("blocksize") or 0,
        width,
    )


def shuffled_lz4_level(settings: Settings, itemsize: int) -> int:
    """The level of a Blosc with these settings if `compress_rows` can stand in for it, or 0."""
    is_usual = (
        settings.get("cname", "lz4") == "lz4"
        and settings.get("shuffle", 1) in (1, "shuffle")
        and settings.get("typesize", itemsize) == itemsize
        and not settings.get("blocksize")
    )
    return int(settings.get("clevel", 5)) if is_usual else 0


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
    "zstd": lambda settings, data: compress_zstd(
        data, settings.get("level", 0), bool(settings.get("checksum"))
    ),
}
