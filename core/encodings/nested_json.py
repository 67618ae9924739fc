"""`data.json`: an array's values as nested lists, in strict JSON."""

import json
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.encodings.banded import BandedFile, too_large
from arrayfs.core.encodings.table import BAND_BYTES, BAND_VALUES, texts
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.model.records.values import jsonable
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.views.cast import cast

_NAME = "data.json"
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _plain(values: NDArray[Any]) -> list[Any]:
    """What JSON can hold, for each index of the first axis."""
    dtype = values.dtype
    if values.ndim > 1:  # A field of a structure can have a shape.
        return list(map(_plain, values))
    if dtype.names:
        rows = zip(*(_plain(values[name]) for name in dtype.names), strict=True)
        return [dict(zip(dtype.names, row, strict=True)) for row in rows]
    if dtype.char in "gG":
        raise BadRequest(f"{_NAME} cannot hold {dtype}; use cast=float64, or data.npy")
    if dtype.kind == "c":
        return _plain(np.stack([values.real, values.imag], axis=1))
    if dtype.kind in "SU":
        return texts(values)
    if dtype.kind in "Mm":
        shown = values.astype(str if dtype.kind == "M" else np.int64)
        values = np.where(np.isnat(values), np.array(None), shown.astype(object))
    return list(map(jsonable, values.tolist()))


def _encode(shape: tuple[int, ...], values: NDArray[Any], first: int) -> bytes:
    following = np.arange(first + 1, first + 1 + len(values))
    closed = np.zeros(len(values), int)  # How many lists end after each value.
    for axis in range(len(shape)):
        closed += following % math.prod(shape[axis:]) == 0
    ends = ["]" * n + "," + "[" * n for n in range(len(shape))] + ["]" * len(shape) + "\n"]
    items = (_dump(item) + ends[n] for item, n in zip(_plain(values), closed.tolist(), strict=True))
    opening = "" if first else "[" * len(shape)
    return (opening + "".join(items)).encode(errors="backslashreplace")


async def encode_json(array: Array) -> File:
    array = cast(array, widened(array.dtype))
    shape = array.shape
    if math.prod(shape[: shape.index(0)] if 0 in shape else shape) > limits.CSV_VALUES:
        raise too_large(array, _NAME, f"{limits.CSV_VALUES:,} values")
    if 0 in shape:
        text = "[]"
        for size in reversed(shape[: shape.index(0)]):
            text = "[" + ",".join([text] * size) + "]"
        return BytesFile(array.name, text.encode() + b"\n")
    elements = max(1, min(BAND_VALUES, BAND_BYTES // array.dtype.itemsize))
    return await BandedFile.of(array, _NAME, elements, partial(_encode, shape))


JSON = Encoding(_NAME, Array, encode_json)
