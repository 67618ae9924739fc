"""`decode=cf`: physical values in place of the stored ones, as xarray gives them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Verb
from arrayfs.core.numeric.calendars import TimeUnits, calendar_name
from arrayfs.core.numeric.dtypes import DType, kind_of, widened
from arrayfs.core.views.attributes import without
from arrayfs.core.views.cast import convert_checked
from arrayfs.core.views.elementwise import Elementwise


class Decoded(Elementwise):
    def __init__(self, base: Array) -> None:
        self._stored, self._markers = cf.declared_dtype(base), cf.missing_values(base)
        self._scale, self._offset = (_factor(base, key) for key in cf.SCALING_KEYS)
        self._is_scaled, self._times = cf.is_scaled(base), _time_units(base)
        super().__init__(base, self._physical_dtype(base), self._unpack)
        used = [*cf.MISSING_KEYS, *cf.SCALING_KEYS, "_Unsigned"]
        if self._is_scaled or self._times:
            used += [*cf.RANGE_KEYS, "omero"]
        if self._times or self.dtype.kind == "b":
            used += ["units", "dtype"] + (["calendar"] if self.dtype.kind == "M" else [])
        self.attributes = without(base.attributes, used)
        self.missing = math.nan if kind_of(self.dtype) == "f" else None

    @property
    def changes_values(self) -> bool:
        masks = bool((self._markers == self._markers).any())
        return self.dtype != self.base.dtype or self._is_scaled or masks

    def _physical_dtype(self, base: Array) -> DType:
        if self._times:
            return self._times.dtype
        if base.attributes.get("dtype") == "bool":
            return np.dtype(bool)
        is_integer, width = kind_of(self._stored) != "f", self._stored.itemsize
        if self._is_scaled:
            single = isinstance(self._scale, np.float32) and (
                self._offset is None
                or (isinstance(self._offset, np.float32) and not (is_integer and width == 4))
            )
            return np.dtype(np.float32 if single else np.float64)
        if is_integer and self._markers.size:
            return np.dtype(np.float32 if width <= 2 else np.float64)
        return self._stored

    def _unpack(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        values = values.view(self._stored)
        missing = cf.is_missing(values, self._markers)
        if self._times is None:
            out[...] = values
            self._apply_scaling(out)
            if kind_of(out.dtype) == "f":
                out[missing] = np.nan
            return
        numbers = values.astype(np.float64 if self._is_scaled else widened(self._stored))
        self._apply_scaling(numbers)
        out[...] = self._times.decode(numbers.ravel(), ~missing.ravel()).reshape(out.shape)

    def _apply_scaling(self, numbers: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            if self._scale is not None:
                numbers *= self._scale
            if self._offset is not None:
                numbers += self._offset

    def pack(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The stored form of `values`, and which of them it holds."""
        flat, is_integer = values.ravel(), kind_of(self._stored) != "f"
        known = ~np.isin(flat, ["NaT", ""]) if flat.dtype.kind == "U" else flat == flat
        numbers, exact = flat[known], np.ones(np.count_nonzero(known), bool)
        if self._times:
            numbers, exact = self._times.encode(numbers, is_integer and not self._is_scaled)
        if self._is_scaled:
            scale = 1 if self._scale is None else self._scale
            with np.errstate(all="ignore"):
                numbers = (numbers.astype(np.float64) - (self._offset or 0)) / scale
            numbers = np.rint(numbers) if is_integer else numbers
        packed, fits = convert_checked(numbers, self._stored)
        stored, held = np.zeros(flat.shape, self._stored), np.ones(flat.shape, bool)
        stored[known], held[known] = packed, exact & fits & ~cf.is_missing(packed, self._markers)
        if self._markers.size or not is_integer:
            stored[~known] = self._markers[0] if self._markers.size else np.nan
        else:
            held &= known
        return stored.view(self.base.dtype).reshape(values.shape), held.reshape(values.shape)


def _factor(array: Array, key: str) -> Any:
    value: Any = array.attributes.get(key)
    if isinstance(value, list | np.ndarray) and len(value) == 1:
        value = value[0]
    if value is None or isinstance(value, np.floating):
        return value
    if not (isinstance(value, int | float | np.integer) and -1e308 < value < 1e308):
        raise BadRequest(f"the {key} {brief(value)} is no single finite number")
    return float(value)


def _time_units(array: Array) -> TimeUnits | None:
    units = str(array.attributes.get("units"))
    if cf.holds_dates(array):
        return TimeUnits.of_dates(units, calendar_name(array.attributes.get("calendar")))
    return TimeUnits.of_durations(units) if cf.holds_durations(array) else None


def decode(array: Array) -> Array:
    """`array` itself if it has nothing to decode."""
    if kind_of(array.dtype) not in "iuf":
        return array
    decoded = Decoded(array)
    return decoded if decoded.changes_values else array


async def decode_view(array: Array, arguments: str) -> Array:
    if arguments.strip() != "cf":
        raise BadRequest(f"{brief(arguments)} is no convention that arrayfs knows")
    return decode(array)


DECODE = Verb("decode", Array, "decode=cf", decode_view)
