"""Zarr v3's codecs that turn the values of an array into other values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.codecs.specs import Codec, Settings, make_codec
from arrayfs.core.formats.zarr.datatypes import fill_value, v3_dtype
from arrayfs.core.numeric.dtypes import DType, little_endian

REGISTERED = ("scale_offset", "cast_value")
_TYPE_KEYS = ("dtype", "astype", "encode_dtype", "decode_dtype")


def make_filter(name: str, settings: Settings, dtype: DType) -> Codec:
    if name == "scale_offset":
        offset, scale = settings.get("offset", 0), settings.get("scale", 1)
        numbers = {"offset": _number(offset, dtype, name), "scale": _number(scale, dtype, name)}
        return Codec(name, numbers, dtype)
    if name == "cast_value":
        return Codec(name, _cast_settings(settings, dtype), dtype)
    # Values pass from one codec to the next, and only the bytes codec gives them a byte order.
    types = {
        key: value.replace(">", "<")
        for key in _TYPE_KEYS
        if isinstance(value := settings.get(key), str)
    }
    return make_codec(name.removeprefix("numcodecs."), {**settings, **types}, dtype)


def _cast_settings(settings: Settings, dtype: DType) -> Settings:
    stored = v3_dtype(settings.get("data_type"))
    if dtype.kind not in "iuf" or stored.kind not in "iuf":
        raise Damaged(f"the codec cast_value cannot store {dtype} as {stored}")
    maps = expect(settings.get("scalar_map") or {}, dict, "scalar_map")

    def pairs(direction: str, source: DType, target: DType) -> list[tuple[float, float]]:
        listed = expect(maps.get(direction, []), list, "scalar_map")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in listed):
            raise Damaged(f"scalar_map must hold pairs, not {brief(listed)}")
        return [
            (_number(old, source, "scalar_map"), _number(new, target, "scalar_map"))
            for old, new in listed
        ]

    return {
        "data_type": stored,
        "rounding": settings.get("rounding", "nearest-even"),
        "out_of_range": settings.get("out_of_range"),
        "encode": pairs("encode", dtype, stored),
        "decode": pairs("decode", stored, dtype),
    }


def _number(value: object, dtype: DType, what: str) -> Any:
    """Settings spell their numbers as fill values are spelled."""
    try:
        if value is not None:
            return fill_value(value, dtype).item()
    except Damaged:
        pass
    raise Damaged(f"{brief(value)} in {what} is no value of the type {dtype}")


def encoded_fill(codec: Codec, fill: NDArray[Any]) -> NDArray[Any]:
    """What an absent inner chunk holds after a filter. numcodecs' leave the value as it is."""
    assert codec.transform.encoded_dtype is not None
    dtype = little_endian(codec.transform.encoded_dtype)
    with np.errstate(all="ignore"):
        try:
            if codec.name in REGISTERED:
                data = fill.reshape(1).view(np.uint8)
                return np.reshape(codec.transform.library.encode(data), ())
            return fill.astype(dtype)
        except (ValueError, TypeError) as error:
            if codec.name in REGISTERED:
                raise Damaged(f"{codec.name} cannot encode the fill_value: {error}") from error
            return np.zeros((), dtype)
