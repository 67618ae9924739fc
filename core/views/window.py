"""`window=`: a range of values stretched over the 256 levels of a picture."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Verb
from arrayfs.core.numeric.dtypes import kind_of
from arrayfs.core.views.arguments import parse_number, split_arguments
from arrayfs.core.views.attributes import without
from arrayfs.core.views.elementwise import Elementwise

# By the CF conventions these tell how to read the values, which the levels no longer are.
_OF_THE_VALUES = {
    *(*cf.MISSING_KEYS, *cf.SCALING_KEYS, *cf.RANGE_KEYS, "_Unsigned", "units", "calendar"),
    *("actual_range", "dtype", "omero"),
}


def window(array: Array, low: float, high: float) -> Array:
    if kind_of(array.dtype) not in "biuf":
        raise BadRequest(f"it needs real numbers, not {array.dtype}; use cast= first")
    if low == high or not math.isfinite(high - low):
        raise BadRequest("LO and HI must differ, by a finite amount")

    def convert(values: NDArray[Any], out: NDArray[Any]) -> None:
        with np.errstate(all="ignore"):
            levels = values.astype(np.float64)
            levels -= low
            levels /= high - low
            levels *= 255
            np.fmax(levels, 0, out=levels)  # Which also turns NaN into 0.
            np.minimum(levels, 255, out=levels)
            out[...] = np.rint(levels, out=levels)

    view = Elementwise(array, np.dtype(np.uint8), convert)
    view.attributes = without(array.attributes, _OF_THE_VALUES)
    view.missing = None
    return view


async def window_view(array: Array, arguments: str) -> Array:
    items = split_arguments(arguments)
    if len(items) != 2:
        raise BadRequest("it takes the two values that become 0 and 255")
    return window(array, parse_number(items[0], "LO"), parse_number(items[1], "HI"))


WINDOW = Verb("window", Array, "window=LO,HI", window_view)
