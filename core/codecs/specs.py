"""Codecs from bytes to bytes, as specs. Only those on an allow-list are run.

The registry of numcodecs is never consulted, because it holds `pickle`.
"""

import base64
import lzma
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numcodecs
import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.base.limits import KiB, human_size
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.dtype_specs import parse_dtype
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.codecs.scaling import CastValue, ScaleOffset
from arrayfs.core.native import undo_step
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.runtime.buffers import Bytes, allocate_array, bytes_of

Settings = Mapping[str, Any]

BYTESWAP = "byteswap"
"""For big-endian storage of the types on which NumPy cannot mark a byte order."""


class Transform(NamedTuple):
    """What a `Codec` stands for, in Python."""

    decode: Callable[[Bytes, int], Bytes]
    """Takes the most bytes that it may give."""
    encoded_size: Callable[[int], int]
    """The most bytes that encoding gives for so many."""
    fixed: bool = True
    """Whether it always gives exactly that many."""
    encoded_dtype: DType | None = None
    """For a filter, which works on elements: their type once encoded."""
    library: Any = None
    """The numcodecs object that it runs, if any."""
    native: tuple[str, int] | None = None
    """The name and option of the native step that decodes it, if any."""


@dataclass(frozen=True)
class Codec:
    """Plain data: a numcodecs id, its settings, and the type of element if those name none."""

    name: str
    settings: Settings
    dtype: DType

    @cached_property
    def transform(self) -> Transform:
        build = _PREPARED.get(self.name) or _ALLOWED[self.name]
        try:
            return build(self.name, self.settings, self.dtype)
        except (TypeError, ValueError, KeyError) as error:
            settings = brief(self.settings)
            raise Damaged(f"the codec {self.name} has bad settings {settings}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Codec, (self.name, self.settings, self.dtype)


def make_codec(name: str, settings: Settings, dtype: DType) -> Codec:
    """For a name from stored metadata. Its settings are checked when a `Pipeline` is made."""
    if name not in _ALLOWED:
        reason = "would run code" if name == "pickle" else "is not one that arrayfs knows"
        raise Damaged(f"the codec {brief(name)} {reason}")
    return Codec(name, settings, dtype)


class Pipeline:
    """Codecs in the order of encoding, for at most `size` bytes; `exact` if always so many."""

    def __init__(self, codecs: Sequence[Codec], size: int, exact: bool = True) -> None:
        if len(codecs) > limits.CODECS:
            raise TooLarge(f"{len(codecs)} codecs are over the limit of {limits.CODECS}")
        self.codecs = codecs
        self.size = size
        self._exact = exact
        self.limits = []
        """The most bytes that each codec may decode to."""
        for codec in codecs:
            self.limits.append(size)
            size = codec.transform.encoded_size(size)
        self.stored_size = size
        self.fixed = exact and all(codec.transform.fixed for codec in codecs)
        if self.size <= limits.CHUNK_BYTES and max([0, *self.limits]) > 2 * limits.CHUNK_BYTES:
            raise TooLarge(f"its filters widen a chunk past {human_size(2 * limits.CHUNK_BYTES)}")

    def __repr__(self) -> str:
        return f"Pipeline({self.codecs}, {self.size}, {self._exact})"

    def decode(self, data: Bytes) -> Bytes:
        if self.size and not data:
            raise Damaged("the chunk is empty")
        for codec, limit in zip(reversed(self.codecs), reversed(self.limits), strict=True):
            data = codec.transform.decode(data, limit)
        if self._exact:
            check_decoded_size(data, self.size)
        return data


def check_decoded_size(data: Bytes, size: int) -> None:
    if len(data) != size:
        problem = "truncated, or of the wrong size" if len(data) < size else "wrong size"
        raise Damaged(f"{problem}: it decodes to {len(data)} bytes, not {size}")


def _compressor(name: str, settings: Settings, dtype: DType) -> Transform:
    decode = compression.DECOMPRESSORS[name]
    if name == "lzma" and settings.get("format") == lzma.FORMAT_RAW:
        decode = partial(
            compression.unlzma, raw_filters=expect(settings["filters"], list, "filters")
        )
    native = (name, 0) if name in compression.NATIVE else None
    return Transform(decode, lambda size: size + size // 8 + 4 * KiB, fixed=False, native=native)


def _native(name: str, option: int, added: int, library: Any = None) -> Transform:
    """A codec that adds a fixed number of bytes."""
    return Transform(
        lambda data, limit: undo_step((name, option, limit), data),
        lambda size: size + added,
        library=library,
        native=(name, option),
    )


def _crc32c(name: str, settings: Settings, dtype: DType) -> Transform:
    return _native(name, settings.get("location") == "start", 4)


def _checksum(
    kind: Any, keys: Sequence[str], name: str, settings: Settings, dtype: DType
) -> Transform:
    codec = kind(**{key: settings[key] for key in keys if settings.get(key) is not None})
    if name in ("adler32", "crc32"):
        return _native(name, codec.location == "start", 4, codec)

    def decode(data: Bytes, limit: int) -> Bytes:
        if len(data) <= 4:
            raise Damaged(f"truncated: too short for its {name} checksum")
        return _run(codec, data, f"the {name} checksum does not match")

    return Transform(decode, lambda size: size + 4, library=codec)


def _shuffle(name: str, settings: Settings, dtype: DType) -> Transform:
    width = expect(settings.get("elementsize", dtype.itemsize), int, "elementsize")
    return _native(name, min(max(width, 1), limits.FILE_BYTES), 0, numcodecs.Shuffle(width))


def _base64(name: str, settings: Settings, dtype: DType) -> Transform:
    def decode(data: Bytes, limit: int) -> Bytes:
        try:
            return base64.b64decode(data)
        except ValueError as error:
            raise Damaged(f"not base64: {error}") from error

    return Transform(decode, lambda size: -(-size // 3) * 4)


def _bitround(name: str, settings: Settings, dtype: DType) -> Transform:
    """Rounding happens on the way in; the stored bits are the values."""
    return Transform(lambda data, _: data, lambda size: size, encoded_dtype=dtype)


def _packbits(name: str, settings: Settings, dtype: DType) -> Transform:
    return _filter(name, numcodecs.PackBits(), lambda size: 1 + -(-size // 8), np.dtype(np.uint8))


def _converter(name: str, settings: Settings, dtype: DType) -> Transform:
    keys = ("decode_dtype", "encode_dtype") if name == "astype" else ("dtype", "astype")
    decoded = filter_dtype(settings.get(keys[0]), dtype)
    encoded = filter_dtype(
        settings.get(keys[1]), np.dtype("u1") if name == "categorize" else decoded
    )
    if name == "delta":
        codec = numcodecs.Delta(decoded, encoded)
    elif name == "fixedscaleoffset":
        offset, scale = settings["offset"], settings["scale"]
        if not (isinstance(offset, int | float) and isinstance(scale, int | float)):
            raise TypeError
        codec = numcodecs.FixedScaleOffset(offset, scale, decoded, encoded)
    elif name == "categorize":
        codec = numcodecs.Categorize(settings["labels"], decoded, encoded)
    else:
        codec = numcodecs.AsType(encoded, decoded)  # Decoding `quantize` is no more than this.
    return _filter(name, codec, lambda size: size // decoded.itemsize * encoded.itemsize, encoded)


def filter_dtype(spec: object, default: DType) -> DType:
    if isinstance(spec, str) and spec in np.sctypeDict:
        spec = np.dtype(spec).str
    return default if spec is None else parse_dtype(spec)


def _filter(name: str, codec: Any, encoded_size: Callable[[int], int], encoded: DType) -> Transform:
    def decode(data: Bytes, limit: int) -> Bytes:
        if len(data) > encoded_size(limit):
            raise Damaged(f"wrong size: {len(data)} bytes are too many for the {name} filter")
        return _run(codec, data, f"wrong size or content for the {name} filter")

    return Transform(decode, encoded_size, encoded_dtype=encoded, library=codec)


def _run(codec: Any, data: Bytes, problem: str) -> Bytes:
    try:
        with np.errstate(all="ignore"):
            decoded = codec.decode(np.frombuffer(data, np.uint8))
    except (RuntimeError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise Damaged(f"{problem} ({error})") from error
    return bytes_of(np.ascontiguousarray(decoded)) if isinstance(decoded, np.ndarray) else decoded


def _scaling(kind: Any, name: str, settings: Settings, dtype: DType) -> Transform:
    codec = kind(settings, dtype)
    encoded = codec.encoded_dtype
    return _filter(name, codec, lambda size: size // dtype.itemsize * encoded.itemsize, encoded)


def pcodec_dtype(dtype: DType) -> DType:
    """The numbers that pcodec sees. Times are their counts."""
    return np.dtype(np.int64) if dtype.kind in "Mm" else dtype


def _pcodec(name: str, settings: Settings, dtype: DType) -> Transform:
    from pcodec import standalone  # Few arrays need it.

    dtype = pcodec_dtype(dtype)
    if dtype.kind not in "iuf" or not dtype.isnative:
        raise Damaged(f"the codec pcodec cannot hold {dtype}")

    def decode(data: Bytes, limit: int) -> Bytes:
        out = allocate_array((limit // dtype.itemsize,), dtype)
        try:
            progress = standalone.simple_decompress_into(bytes(data), out)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Damaged(f"the pcodec data is damaged or truncated: {error}") from error
        if not progress.finished:
            raise Damaged(f"wrong size: the pcodec data holds more than {len(out)} numbers")
        return bytes_of(out[: progress.n_processed])

    return Transform(decode, lambda size: 2 * size + 64 * KiB, fixed=False)


def _byteswap(name: str, settings: Settings, dtype: DType) -> Transform:
    def decode(data: Bytes, limit: int) -> Bytes:
        if len(data) % dtype.itemsize:
            raise Damaged(f"wrong size: {len(data)} bytes are no whole number of elements")
        return bytes_of(np.frombuffer(data, f"u{dtype.itemsize}").byteswap())

    return Transform(decode, lambda size: size)


_Builder = Callable[[str, Settings, DType], Transform]
# A format prepares the settings of these, so `make_codec` does not take their names.
_PREPARED: dict[str, _Builder] = {
    BYTESWAP: _byteswap,
    "cast_value": partial(_scaling, CastValue),
    "scale_offset": partial(_scaling, ScaleOffset),
}
_ALLOWED: dict[str, _Builder] = {
    **dict.fromkeys(("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"), _compressor),
    "adler32": partial(_checksum, numcodecs.Adler32, ["location"]),
    "crc32": partial(_checksum, numcodecs.CRC32, ["location"]),
    "crc32c": _crc32c,
    "fletcher32": partial(_checksum, numcodecs.Fletcher32, []),
    "jenkins_lookup3": partial(_checksum, numcodecs.JenkinsLookup3, ["initval"]),
    "astype": _converter,
    "base64": _base64,
    "bitround": _bitround,
    "categorize": _converter,
    "delta": _converter,
    "fixedscaleoffset": _converter,
    "packbits": _packbits,
    "pcodec": _pcodec,
    "quantize": _converter,
    "shuffle": _shuffle,
}
