"""`cast=`: another element type. Floats saturate into integers; all else is `astype`."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Verb
from arrayfs.core.native import widen_rows
from arrayfs.core.numeric.dtypes import DType, integer_bounds, is_ml, kind_of, ml_dtype, widened
from arrayfs.core.numeric.placing import have_dense_rows
from arrayfs.core.views.elementwise import Elementwise

_TYPE_NAME = re.compile(r"[<|=]?[A-Za-z_][A-Za-z0-9_]*(\[[0-9]*[A-Za-z]+\])?")
_SMALL_INTEGERS = frozenset(map(np.dtype, ("u1", "i1", "u2", "i2")))
_SHORTEST_ROW = 32  # NumPy joins shorter ones, such as the colours of a pixel, and is quicker.


def parse_dtype(name: str) -> DType:
    if (extended := ml_dtype(name)) is not None:
        return extended
    try:
        dtype = np.dtype(name) if _TYPE_NAME.fullmatch(name) else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise BadRequest(f"{brief(name)} is no little-endian NumPy or ml_dtypes type")
    unitless = dtype.kind in "Mm" and np.datetime_data(dtype)[0] == "generic"
    if dtype.kind not in "biufcMmSU" or unitless or not 0 < dtype.itemsize <= limits.ELEMENT_BYTES:
        raise BadRequest(f"{brief(name)} is no type of a fixed size and unit")
    return dtype


class Cast(Elementwise):
    """The one elementwise view that can be written through."""


def cast(array: Array, dtype: DType) -> Array:
    if dtype == array.dtype:
        return array
    if not np.can_cast(widened(array.dtype), widened(dtype), "unsafe"):
        raise BadRequest(f"{array.dtype} cannot be cast to {dtype}")
    return Cast(array, dtype, convert, in_steps=not _is_widening(array.dtype, dtype))


def convert(values: NDArray[Any], out: NDArray[Any]) -> None:
    if (
        _is_widening(values.dtype, out.dtype)
        and have_dense_rows(out, values)
        and out.shape[-1] >= _SHORTEST_ROW
    ):
        widen_rows(out, values, values.dtype.kind == "i")
        return
    source, target = kind_of(values.dtype), kind_of(out.dtype)
    if source == "c" and target in "iufMm":
        values, source = values.real, "f"
    with np.errstate(all="ignore"):
        if is_ml(values.dtype):  # Exact, and ml_dtypes lacks some direct casts.
            values = values.astype(widened(values.dtype))
        if source == "f" and target in "iu":
            values = _saturate(values, out.dtype)
        try:
            if is_ml(out.dtype) and source not in "biufc":
                values = values.astype(widened(out.dtype))
            np.copyto(out, values, casting="unsafe")
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise Damaged(f"a value cannot be cast to {out.dtype}: {error}") from error


def _is_widening(source: DType, target: DType) -> bool:
    return target == np.float32 and source in _SMALL_INTEGERS


def _saturate(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    least, most = integer_bounds(dtype)
    floats = np.atleast_1d(values).astype(np.promote_types(values.dtype, np.float32), copy=False)
    # The largest integer may be no float, but the power of two after it is.
    beyond = floats.dtype.type(most + 1)
    clipped = np.clip(floats, least, np.nextafter(beyond, 0))
    clipped[np.isnan(clipped)] = 0
    result: NDArray[Any] = clipped.astype(widened(dtype))
    result[floats >= beyond] = most
    return result.reshape(values.shape)


async def cast_view(array: Array, arguments: str) -> Array:
    return cast(array, parse_dtype(arguments.strip()))


CAST = Verb("cast", Array, "cast=float32", cast_view)
