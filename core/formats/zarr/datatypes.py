"""Zarr's spellings of element types and fill values, in both versions."""

import base64
import json
import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.codecs.dtype_specs import (
    DEEPEST_STRUCTURE,
    checked_dtype,
    parse_dtype,
    unsupported_dtype,
)
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.model.array import Array
from arrayfs.core.numeric.dtypes import (
    BYTES,
    STRING,
    DType,
    is_ml,
    kind_of,
    little_endian,
    ml_dtype,
)

_V3_TYPE = re.compile(r"bool|u?int(?:8|16|32|64)|float(?:16|32|64)|complex(?:64|128)")
_V3_SIZED = {
    "fixed_length_utf32": ("<U", 4),
    "null_terminated_bytes": ("S", 1),
    "raw_bytes": ("V", 1),
}
_V3_STRINGS = {"string": STRING, "bytes": BYTES, "variable_length_bytes": BYTES}
_SIZED_NAMES = {code[-1]: name for name, (code, _) in _V3_SIZED.items()}


def v3_dtype(spec: object, depth: int = 0) -> DType:
    """The type, little-endian: a codec gives the stored byte order."""
    name, settings = spec, {}
    if isinstance(spec, dict):
        name = spec.get("name")
        settings = expect(spec.get("configuration", {}), dict, "the data type's configuration")
    name = expect(name, str, "data_type")
    if (extended := ml_dtype(name)) is not None:
        return extended
    if name in _V3_STRINGS and not depth:
        return _V3_STRINGS[name]
    if _V3_TYPE.fullmatch(name):
        return np.dtype(name)
    if (raw := re.fullmatch(r"r(\d{1,10})", name)) and int(raw[1]) % 8 == 0:
        return checked_dtype(f"V{int(raw[1]) // 8}", spec)
    if name in _V3_SIZED:
        code, unit = _V3_SIZED[name]
        length, spare = divmod(expect(settings.get("length_bytes"), int, "length_bytes"), unit)
        if not spare:
            return checked_dtype(f"{code}{length}", spec)
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        unit_name = expect(settings.get("unit"), str, "the time unit")
        scale = expect(settings.get("scale_factor", 1), int, "scale_factor")
        suffix = "" if unit_name == "generic" else f"[{scale}{unit_name}]"
        return parse_dtype(("<M8" if name == "numpy.datetime64" else "<m8") + suffix)
    if name in ("structured", "struct") and depth <= DEEPEST_STRUCTURE:
        fields = [
            _v3_field(field, depth) for field in expect(settings.get("fields"), list, "fields")
        ]
        return checked_dtype(fields, spec)
    raise unsupported_dtype(spec)


def _v3_field(field: object, depth: int) -> tuple[str, DType]:
    if isinstance(field, dict):
        field = [field.get("name"), field.get("data_type")]
    if not isinstance(field, list) or len(field) != 2:
        raise unsupported_dtype(field)
    return expect(field[0], str, "a field's name"), v3_dtype(field[1], depth + 1)


def fill_value(value: object, stored: DType) -> NDArray[Any]:
    """A 0-d little-endian array. `null` gives zeros."""
    dtype = little_endian(stored)
    if value is None and not dtype.hasobject:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="ignore"):
            return _fill(value, stored).astype(dtype)
    except (ValueError, TypeError, OverflowError, KeyError) as error:
        raise Damaged(f"the fill_value {brief(value)} does not fit the dtype {dtype}") from error


def _fill(value: Any, dtype: DType) -> NDArray[Any]:
    kind = kind_of(dtype)
    if kind == "O":
        return np.array(_string(value, dtype is STRING), dtype)
    if kind in "biufMmU" and isinstance(value, list):
        (value,) = value  # netcdf-c 4.8.0 wrote a list of one.
    if kind == "f":
        return _float(value, dtype)
    if kind == "c":
        real, imaginary = value if isinstance(value, list) else (value, 0)
        half = np.dtype(f"<f{dtype.itemsize // 2}")
        pair = np.array([_float(real, half), _float(imaginary, half)])
        return pair.view(little_endian(dtype)).reshape(())
    if kind in "Mm":
        ticks = -(1 << 63) if value == "NaT" else _integer(value)
        return np.array(ticks, np.int64).view(little_endian(dtype))
    if kind in "biu":
        result = np.array(_integer(value), np.int8 if is_ml(dtype) else dtype).astype(dtype)
        if int(result) != _integer(value):
            raise OverflowError
        return result
    if value == 0:  # What zarr-python 2 writes by default, whatever the type.
        return np.zeros((), dtype)
    if kind == "U":
        return np.array(expect(value, str, "fill_value"), dtype)
    if isinstance(value, dict) and dtype.names:
        result = np.zeros((), dtype)
        for name in dtype.names:
            result[name] = _fill(value[name], dtype[name])
        return result
    data = bytes(value) if isinstance(value, list) else base64.b64decode(value, validate=True)
    padded = data.ljust(dtype.itemsize, b"\0") if kind == "S" or not data else data
    return np.frombuffer(padded, dtype).reshape(())


def _string(value: Any, is_text: bool) -> str | bytes:
    if not value:  # zarr-python 2 writes 0 by default.
        return "" if is_text else b""
    if is_text:
        return str(value)
    return bytes(value) if isinstance(value, list) else base64.b64decode(value, validate=True)


def _float(value: object, dtype: DType) -> NDArray[Any]:
    if isinstance(value, str) and value.startswith("0x"):
        bits = int(value, 16).to_bytes(dtype.itemsize, "little")
        return np.frombuffer(bits, little_endian(dtype)).reshape(())
    if not isinstance(value, str | int | float):
        raise TypeError
    return np.array(float(value)).astype(dtype)  # `float` also parses "NaN" and "-Infinity".


def _integer(value: object) -> int:
    if isinstance(value, int | str) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise TypeError


def _check_fixed_size(dtype: DType) -> None:
    if dtype.hasobject:
        raise BadRequest("strings of variable length cannot be written; use data.json, or cast=U64")


def dump_v3_dtype(dtype: DType) -> object:
    """Beyond numbers, the names are those of zarr-python."""
    _check_fixed_size(dtype)
    if dtype.names:
        fields = [[name, dump_v3_dtype(dtype[name])] for name in dtype.names]
        return {"name": "structured", "configuration": {"fields": fields}}
    if dtype.subdtype or dtype.char in "gG":
        raise BadRequest(f"zarr v3 has no type for {dtype}; use cast=float64, or data.npy")
    if dtype.kind in _SIZED_NAMES and not is_ml(dtype):
        return {"name": _SIZED_NAMES[dtype.kind], "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        name = f"numpy.{dtype.type.__name__}"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": scale}}
    return dtype.name


def dump_missing(array: Array) -> int | str | None:
    """The `_FillValue` attribute in v3. xarray requires the spelling for the present dtype."""
    value = array.attributes.get("_FillValue", array.missing)
    try:
        if isinstance(value, str):
            (value,) = struct.unpack("<d", base64.b64decode(value))
        if type(value) not in (int, float):
            return None
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                return base64.b64encode(struct.pack("<d", array.dtype.type(value))).decode()
        if array.dtype.kind in "iu" and int(value) == value:
            return int(array.dtype.type(int(value)))
    except (ValueError, OverflowError, struct.error):
        pass  # It is no value of this type.
    return None


def dump_v2_dtype(dtype: DType) -> Any:
    _check_fixed_size(dtype)
    if dtype.names:
        fields = [(name, dtype[name]) for name in dtype.names]
        return [
            [name, dump_v2_dtype(f.base), *([f.shape] if f.shape else [])] for name, f in fields
        ]
    return dtype.name if is_ml(dtype) else dtype.str


def dump_fill_value(fill: NDArray[Any]) -> Any:
    match kind_of(fill.dtype):
        case "f":
            return float(fill) if np.isfinite(float(fill)) else json.dumps(float(fill))
        case "c":
            return [dump_fill_value(fill.real), dump_fill_value(fill.imag)]
        case "i" | "u":
            return int(fill)
        case "M" | "m":
            return int(fill.view(np.int64))
        case "S":
            return base64.b64encode(fill.item()).decode()
        case "V":
            return base64.b64encode(fill.tobytes()).decode()
    return fill.item()
