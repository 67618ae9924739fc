"""`cast=`: another element type. Floats saturate into integers; all else is `astype`."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.codecs.delivery import casting
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array, Conversion
from arrayfs.core.model.content import Verb
from arrayfs.core.numeric.dtypes import DType, integer_bounds, is_ml, kind_of, ml_dtype, widened
from arrayfs.core.numeric.placing import is_worth_native
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.attributes import without
from arrayfs.core.views.elementwise import Elementwise

_TYPE_NAME = re.compile(r"[<|=]?[A-Za-z_][A-Za-z0-9_]*(\[[0-9]*[A-Za-z]+\])?")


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
    def __init__(self, base: Array, dtype: DType) -> None:
        self._delivery = casting(cf.declared_dtype(base), dtype)
        super().__init__(base, dtype, convert, in_steps=not self._delivery)
        if base.dtype.hasobject and dtype.kind in "SU":
            self._convert = _convert_uncut
        if cf.declared_dtype(base) != base.dtype:
            self._convert = lambda values, out: convert(values.view(cf.declared_dtype(base)), out)
            self.attributes = without(base.attributes, ["_Unsigned"])
        if (markers := cf.missing_values(base)).size and kind_of(base.dtype) in "iuf":
            self._restate(markers)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        conversion = Conversion(lambda _: self._delivery, (1,) * len(region))
        if not await self.base.read_converted(region, out, context, conversion):
            await super().read_with(region, out, context)

    def _restate(self, markers: NDArray[Any]) -> None:
        """Declare as missing what the markers become, where the attributes no longer name it."""
        if kind_of(self.dtype) not in "iuf":
            return
        cast, held = convert_checked(markers, self.dtype)
        # A float that is too large saturates. A marker that wraps or becomes 0 would hide data.
        saturates = (cast != 0) & (kind_of(markers.dtype) == "f") & (markers == np.floor(markers))
        kept = cast[held | saturates].astype(widened(self.dtype)).tolist()
        if repr(kept) != repr(cf.missing_values(self).astype(widened(self.dtype)).tolist()):
            self.attributes = without(self.attributes, cf.MISSING_KEYS)
            self.missing = kept[0] if kept else None
            if others := [value for value in kept[1:] if np.isfinite(value)]:
                self.attributes["missing_value"] = others


def cast(array: Array, dtype: DType) -> Array:
    if dtype == array.dtype:
        return array
    if not np.can_cast(widened(array.dtype), widened(dtype), "unsafe"):
        raise BadRequest(f"{array.dtype} cannot be cast to {dtype}")
    return Cast(array, dtype)


def convert(values: NDArray[Any], out: NDArray[Any]) -> None:
    if is_worth_native(out, values) and (delivery := casting(values.dtype, out.dtype)):
        delivery.deliver(np.broadcast_to(values, out.shape), out)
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


def _convert_uncut(strings: NDArray[Any], out: NDArray[Any]) -> None:
    """Nothing declares how long strings of variable length are, so a width is only a guess."""
    width = out.dtype.itemsize // np.dtype((out.dtype.type, 1)).itemsize
    if (longest := max(map(len, strings.flat), default=0)) > width:
        raise BadRequest(
            f"cast={out.dtype.kind}{width} would cut a string of length {longest:,}; "
            "give a width that holds the longest"
        )
    convert(strings, out)


def convert_checked(values: NDArray[Any], dtype: DType) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """`values` as `dtype`, and which of them it holds. Rounding to a float counts as holding."""
    out = np.empty(values.shape, dtype)
    convert(values, out)
    if dtype.names:  # Fields are assigned by position, and a plain value goes to each.
        fields = [values[name] for name in values.dtype.names or ()] or [values] * len(dtype.names)
        held = np.ones(values.shape, bool)
        for field, name in zip(fields, dtype.names, strict=True):
            _, fits = convert_checked(field, dtype[name].base)
            held &= fits.all(tuple(range(values.ndim, fits.ndim)))
        return out, held
    given, found = (each.astype(widened(each.dtype), copy=False) for each in (values, out))
    source, target = given.dtype.kind, found.dtype.kind
    if not {source, target} <= set("biufc"):
        back = np.empty_like(values)
        convert(out, back)
        parsed = source in "SU" and target not in "SU"  # "1.50" is held as 1.5.
        return out, np.asarray((back == values) | (values != values) | parsed)
    if target in "fc":
        held = np.isfinite(found) == np.isfinite(given)
    elif source == "b":
        held = found == given
    else:
        least, most = (0, 1) if target == "b" else integer_bounds(dtype)
        real = given.real.astype(np.float64) if source in "fc" else given
        held = (found == real) & (real >= least) & (real < most + 1)
    return out, np.asarray(held & (given.imag == 0) if source == "c" != target else held)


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
