"""The encoder for each codec of `specs.py`."""

import base64
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, ReadOnly, brief
from arrayfs.core.codecs.checksums import crc32c
from arrayfs.core.codecs.compressors import COMPRESSORS, Encode, compressor, shuffled_lz4_level
from arrayfs.core.codecs.specs import BYTESWAP, Codec, filter_dtype, pcodec_dtype
from arrayfs.core.native import compress_rows
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import laid_out
from arrayfs.core.runtime.buffers import Bytes, bytes_of


def dense_encoder(codecs: Sequence[Codec], layout: Layout) -> Callable[[NDArray[Any]], Bytes]:
    """Puts a chunk of any strides in `layout`, and applies `codecs`."""
    encode, level = pipeline(codecs, layout.dtype), 0
    if [codec.name for codec in codecs] == ["blosc"]:
        level = shuffled_lz4_level(codecs[0].settings, layout.dtype.itemsize)
    order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])

    def encode_chunk(chunk: NDArray[Any]) -> Bytes:
        is_as_stored = level and chunk.dtype == layout.dtype and chunk.shape == layout.shape
        frame = compress_rows(chunk.transpose(order), level) if is_as_stored else None
        return frame or encode(laid_out(chunk, layout))

    return encode_chunk


def pipeline(codecs: Sequence[Codec], dtype: DType) -> Encode:
    """Applies `codecs` in turn to elements of `dtype`."""
    steps = []
    for codec in codecs:
        try:
            steps.append(_step(codec, dtype))
        except (TypeError, ValueError, KeyError, AttributeError, BadRequest) as error:
            settings = brief(dict(codec.settings))
            raise ReadOnly(f"the codec {codec.name} cannot encode with {settings}") from error
        if (encoded := codec.transform.encoded_dtype) is not None:
            dtype = encoded

    def encode(data: Bytes) -> Bytes:
        for step in steps:
            data = step(data)
        return data

    return encode


def _step(codec: Codec, dtype: DType) -> Encode:
    name, settings = codec.name, codec.settings
    if name in COMPRESSORS:
        return compressor(name, settings, dtype.itemsize)
    if name == BYTESWAP:
        return lambda data: bytes_of(np.frombuffer(data, f"u{dtype.itemsize}").byteswap())
    if name == "crc32c":
        return partial(_with_crc32c, settings.get("location") == "start")
    if name == "base64":
        return base64.b64encode
    if name == "bitround":
        rounding = partial(_run, numcodecs.BitRound(settings["keepbits"]), dtype)
        rounding(bytes(dtype.itemsize))  # BitRound checks the type only when it encodes.
        return rounding
    if name == "quantize":
        decoded = filter_dtype(settings.get("dtype"), dtype)
        quantize = numcodecs.Quantize(settings["digits"], decoded, codec.transform.encoded_dtype)
        return partial(_run, quantize, decoded)
    if name == "pcodec":
        from numcodecs.pcodec import PCodec

        known = inspect.signature(PCodec).parameters
        library = PCodec(**{key: settings[key] for key in known if key in settings})
        return partial(_run, library, pcodec_dtype(dtype))
    if codec.transform.library:
        return partial(_run, codec.transform.library, np.dtype(np.uint8))
    raise ReadOnly(f"the codec {name} cannot encode")


def _with_crc32c(at_start: bool, data: Bytes) -> Bytes:
    checksum = crc32c(data).to_bytes(4, "little")
    return b"".join((checksum, data) if at_start else (data, checksum))


def _run(library: Any, dtype: DType, data: Bytes) -> Bytes:
    try:
        with np.errstate(all="ignore"):
            encoded = library.encode(np.frombuffer(data, dtype))
    except ValueError as error:
        raise BadRequest(f"the array's codecs cannot store these values: {error}") from error
    return bytes_of(np.ascontiguousarray(encoded)) if isinstance(encoded, np.ndarray) else encoded
