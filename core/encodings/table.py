"""`data.csv`: one line for each index of the first axis."""

import math
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged
from arrayfs.core.base.limits import KiB
from arrayfs.core.encodings.banded import BandedFile, too_large
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.views.cast import cast

_NAME = "data.csv"
BAND_VALUES = 8 * KiB  # Formatting holds the interpreter's lock, so each turn is short.
BAND_BYTES = 256 * KiB
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMERAL = re.compile(r"[+-][0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")


def _quoted(text: str) -> str:
    if _FORMULA.match(text) and not _NUMERAL.fullmatch(text):
        text = "'" + text  # A spreadsheet would run it, quoted or not.
    return '"' + text.replace('"', '""') + '"'


def texts(values: NDArray[Any]) -> list[str]:
    """Flat strings of any type. Bytes that are no UTF-8 are escaped."""
    if values.dtype.kind == "U" and np.ascontiguousarray(values).view(np.uint32).max() > 0x10FFFF:
        raise Damaged("its text is not valid UTF-32")
    return [
        text if isinstance(text, str) else text.decode(errors="backslashreplace")
        for text in values.tolist()
    ]


def _cells(values: NDArray[Any]) -> Iterable[str]:
    kind = values.dtype.kind
    if values.dtype.names:
        return map(",".join, zip(*(_cells(values[n]) for n in values.dtype.names), strict=True))
    if kind in "SUO":
        return map(_quoted, texts(values))
    if kind in "biu" or values.dtype == np.float64:
        return map(repr, (values.view(np.uint8) if kind == "b" else values).tolist())
    cells: list[str] = values.astype(str).tolist()  # The fewest digits that give the value back.
    return cells


def _encode(columns: int, values: NDArray[Any], first: int) -> bytes:
    text = [","] * (2 * len(values))
    text[::2] = _cells(values)
    ends = range(2 * (-(first + 1) % columns) + 1, len(text), 2 * columns)
    text[ends.start :: ends.step] = ["\n"] * len(ends)
    return "".join(text).encode(errors="backslashreplace")


async def encode_csv(array: Array) -> File:
    array = cast(array, widened(array.dtype))
    fields = array.dtype.names or ()
    if any(dtype.kind == "V" for dtype in [array.dtype[n] for n in fields] or [array.dtype]):
        raise BadRequest(f"{array.name}: {_NAME} cannot hold {array.dtype}; use data.npy")
    most = 1 if fields else 2
    axes = list(range(len(array.shape)))
    if len(axes) > most:
        axes = [axis for axis in axes if array.shape[axis] != 1]
    if extra := axes[:-most]:
        mend = ",".join("0" if axis in extra else ":" for axis in range(extra[-1] + 1))
        raise BadRequest(
            f"{array.name}: the shape {list(array.shape)} has too many axes for {_NAME}; "
            f"choose a part first, as with slice={mend}/{_NAME}"
        )
    width = len(fields) or 1
    if math.prod(array.shape) * width > limits.CSV_VALUES:
        raise too_large(array, _NAME, f"{limits.CSV_VALUES:,} values")
    columns = array.shape[axes[1]] if axes[1:] else 1
    elements = max(1, min(BAND_VALUES // width, BAND_BYTES // array.dtype.itemsize))
    body = await BandedFile.of(array, _NAME, elements, partial(_encode, columns))
    if not fields:
        return body
    header = (",".join(map(_quoted, fields)) + "\n").encode(errors="backslashreplace")
    return JoinedFile(array.name, [BytesFile(array.name, header), body])


CSV = Encoding(_NAME, Array, encode_csv)
