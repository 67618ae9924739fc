"""Zarr's `scale_offset` and `cast_value`, with the interface of a numcodecs filter.

Both take the bytes of little-endian elements. A value that does not fit raises ValueError.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.numeric.dtypes import DType, integer_bounds, kind_of


class ScaleOffset:
    """Stores `(value - offset) * scale`, computed in the elements' own type."""

    def __init__(self, settings: Mapping[str, Any], dtype: DType) -> None:
        self.encoded_dtype = self._dtype = dtype
        self._offset, self._scale = settings["offset"], settings["scale"]
        if kind_of(dtype) not in "iuf" or not self._scale:
            raise ValueError

    def encode(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        values = data.view(self._dtype)
        if kind_of(self._dtype) == "f":
            offset, scale = np.array([self._offset, self._scale], self._dtype)
            return np.asarray((values - offset) * scale)
        return self._narrowed((self._widened(values) - self._offset) * self._scale)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        values = data.view(self._dtype)
        if kind_of(self._dtype) == "f":
            offset, scale = np.array([self._offset, self._scale], self._dtype)
            return np.asarray(values / scale + offset)
        values = self._widened(values)
        if (values % self._scale).any():
            raise ValueError(f"a stored value is no multiple of the scale {self._scale}")
        return self._narrowed(values // self._scale + self._offset)

    def _widened(self, values: NDArray[Any]) -> NDArray[Any]:
        """NumPy's integers wrap around in silence, so Python's serve where int64 could."""
        most = max(-int(values.min()), int(values.max())) + abs(self._offset) + 1
        return values.astype(np.int64 if most * abs(self._scale) < 1 << 63 else object)

    def _narrowed(self, values: NDArray[Any]) -> NDArray[Any]:
        least, most = integer_bounds(self._dtype)
        if int(values.min()) < least or int(values.max()) > most:
            raise ValueError(f"a scaled value is outside the range of {self._dtype}")
        return values.astype(self._dtype)


class CastValue:
    """Stores each value in another type. `encode` and `decode` in the settings map special ones."""

    def __init__(self, settings: Mapping[str, Any], dtype: DType) -> None:
        self.encoded_dtype: DType = settings["data_type"]
        self._dtype, self._settings = dtype, settings

    def encode(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        return self._cast(data.view(self._dtype), self.encoded_dtype, "encode")

    def decode(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        return self._cast(data.view(self.encoded_dtype), self._dtype, "decode")

    def _cast(self, values: NDArray[Any], dtype: DType, direction: str) -> NDArray[Any]:
        from cast_value_rs import cast_array  # Few arrays need it.

        cast: NDArray[Any] = cast_array(
            np.require(values, requirements="A"),
            target_dtype=dtype,
            rounding_mode=self._settings["rounding"],
            out_of_range_mode=self._settings["out_of_range"],
            scalar_map_entries=self._settings[direction] or None,
        )
        return cast
