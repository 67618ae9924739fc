"""Element types as JSON metadata spells them for NumPy: `"<u2"`, or a list of fields."""

import re
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.codecs.metadata import expect, expect_shape
from arrayfs.core.numeric.dtypes import DType, ml_dtype

_TYPE_STRING = re.compile(r"[<>|=]?(?:[biufcSUV]\d{1,10}|[Mm]8(?:\[\d{0,9}[A-Za-zμ]+\])?)")
DEEPEST_STRUCTURE = 16


def parse_dtype(spec: object, depth: int = 0) -> DType:
    """The type as stored, so of either byte order."""
    if isinstance(spec, str) and (extended := ml_dtype(spec)) is not None:
        return extended
    if isinstance(spec, str) and _TYPE_STRING.fullmatch(spec):
        return checked_dtype(spec, spec)
    if not isinstance(spec, list) or depth > DEEPEST_STRUCTURE:
        raise unsupported_dtype(spec)
    fields = []
    for field in spec:
        if not isinstance(field, list) or len(field) not in (2, 3):
            raise unsupported_dtype(spec)
        shape = expect_shape(field[2], "a field's shape") if field[2:] else ()
        fields.append(
            (expect(field[0], str, "a field's name"), parse_dtype(field[1], depth + 1), shape)
        )
    return checked_dtype(fields, spec)


def checked_dtype(description: Any, spec: object) -> DType:
    try:
        dtype: DType = np.dtype(description)
    except (TypeError, ValueError, OverflowError) as error:
        raise unsupported_dtype(spec) from error
    if dtype.itemsize <= 0:
        raise unsupported_dtype(spec)
    if dtype.itemsize > limits.ELEMENT_BYTES:
        raise TooLarge(
            f"an element of dtype {brief(spec)} is over the limit of "
            f"{limits.human_size(limits.ELEMENT_BYTES)}"
        )
    return dtype


def unsupported_dtype(spec: object) -> Damaged:
    return Damaged(f"the dtype {brief(spec)} is unknown, or has no fixed size in bytes")
