"""What the CF conventions say that an array's stored values mean, as xarray reads them."""

import base64
import math
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.model.array import Array
from arrayfs.core.numeric.dtypes import DType, integer_bounds, kind_of, widened

MISSING_KEYS = ("_FillValue", "missing_value")
SCALING_KEYS = ("scale_factor", "add_offset")
RANGE_KEYS = ("valid_range", "valid_min", "valid_max")
_DATES = re.compile(r"\s*\w+ +since +[+-]?\d")


def declared_dtype(array: Array) -> DType:
    """The type that the stored bits are meant as: `_Unsigned` overrides an integer's sign."""
    kind = {"true": "u", "false": "i"}.get(str(array.attributes.get("_Unsigned")).lower())
    if kind and array.dtype.kind in "iu":
        return np.dtype(f"{kind}{array.dtype.itemsize}")
    return array.dtype


def is_scaled(array: Array) -> bool:
    return any(array.attributes.get(key) is not None for key in SCALING_KEYS)


def holds_dates(array: Array) -> bool:
    return bool(_DATES.match(str(array.attributes.get("units"))))


def holds_durations(array: Array) -> bool:
    attributes = array.attributes
    return str(attributes.get("dtype")).startswith("timedelta64") and "units" in attributes


def packing(attributes: Mapping[str, Any]) -> dict[str, str]:
    """The attributes without which stored values would be misread, in a form to compare."""
    keys = [*SCALING_KEYS, *MISSING_KEYS, "_Unsigned"]
    is_duration = str(attributes.get("dtype")).startswith("timedelta64")
    if is_duration or _DATES.match(str(attributes.get("units"))):
        keys += ["units", "calendar"]
    return {key: repr(attributes[key]) for key in keys if attributes.get(key) is not None}


def missing_values(array: Array) -> NDArray[Any]:
    """The values that mark an element as unknown, in the declared type. The first is written."""
    dtype = declared_dtype(array)
    if kind_of(dtype) not in "iuf":
        return np.array(["NaT"] if dtype.kind in "Mm" else [], dtype)
    fill, others = (array.attributes.get(key) for key in MISSING_KEYS)
    given = [array.missing if fill is None else fill]
    given += list(others) if isinstance(others, list | np.ndarray) else [others]
    numbers = [number for number in map(_number, given) if number is not None]
    if kind_of(dtype) == "f":
        with np.errstate(over="ignore"):
            return np.array(numbers, np.float64).astype(dtype)
    bounds = [*integer_bounds(dtype), *integer_bounds(array.dtype)]
    whole = [int(n) for n in numbers if min(bounds) <= n <= max(bounds) and n == int(n)]
    if dtype == np.int64 and (holds_dates(array) or holds_durations(array)):
        whole.append(min(bounds))  # This is how xarray stores NaT.
    return np.array([n % 2**64 for n in whole], np.uint64).astype(widened(dtype)).astype(dtype)


def is_missing(values: NDArray[Any], markers: NDArray[Any]) -> NDArray[np.bool_]:
    """NaN and NaT count as missing, whatever the markers are."""
    found = np.asarray(values != values)
    for marker in markers[markers == markers]:
        found |= values == marker
    return found


def _number(value: object) -> float | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
        with suppress(ValueError, struct.error):  # xarray writes a float as its bytes, in base64.
            return float(struct.unpack("<d", base64.b64decode(value))[0])
    if isinstance(value, float) or (type(value) is int and abs(value) < math.ldexp(1, 1023)):
        return value
    return None
