"""Element types: NumPy's and ml_dtypes', always little-endian once decoded."""

import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from arrayfs.core.base.errors import BadRequest

DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object, metadata={"name": "string"})
"""Text of variable length. Its elements are Python objects, so an array of it has no bytes."""
BYTES: DType = np.dtype(object, metadata={"name": "bytes"})

_ML_NAME = re.compile(r"bfloat16|float[468]_[a-z0-9]+|u?int[124]")


def ml_dtype(name: str) -> DType | None:
    """The ml_dtypes type called `name`, if there is one."""
    if not _ML_NAME.fullmatch(name):
        return None
    import ml_dtypes  # Importing it is slow, and most arrays do not need it.

    kind = getattr(ml_dtypes, name, None)
    return np.dtype(kind) if kind else None


def is_ml(dtype: DType) -> bool:
    return bool(dtype.type.__module__ == "ml_dtypes")


def integer_bounds(dtype: DType) -> tuple[int, int]:
    bits = int(dtype.name[-1]) if is_ml(dtype) else 8 * dtype.itemsize
    least = 0 if kind_of(dtype) == "u" else -(1 << bits - 1)
    return least, least + (1 << bits) - 1


def widened(dtype: DType) -> DType:
    """`dtype`, or for one that NumPy itself lacks, a NumPy type that holds all its values."""
    if dtype.names:
        return np.dtype([(name, widened(dtype[name])) for name in dtype.names])
    if dtype.subdtype:
        return np.dtype((widened(dtype.base), dtype.shape))
    if not is_ml(dtype):
        return dtype
    return np.dtype({"i": np.int8, "u": np.uint8}.get(dtype.name[0], np.float32))


def kind_of(dtype: DType) -> str:
    """NumPy's kind letter, which ml_dtypes' own types do not report reliably."""
    return widened(dtype).kind


def little_endian(dtype: DType) -> DType:
    return dtype if is_ml(dtype) or dtype.hasobject else dtype.newbyteorder("=")


def describe_dtype(dtype: DType) -> str | list[Any]:
    """A name such as `uint16`; for text a type string; for a structure its list of fields."""
    if dtype.hasobject and dtype.metadata:
        return str(dtype.metadata["name"])
    if dtype.names:
        return [_describe_field(name, dtype[name]) for name in dtype.names]
    return dtype.str if dtype.kind in "SUV" and not is_ml(dtype) else dtype.name


def _describe_field(name: str, dtype: DType) -> list[Any]:
    base = dtype.base
    described = describe_dtype(base) if base.names or is_ml(base) else base.str
    return [name, described, list(dtype.shape)] if dtype.shape else [name, described]


def plain_dtype(given: DTypeLike) -> DType:
    dtype = np.dtype(given)
    if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise BadRequest(f"{dtype} is no type of a fixed size")
    return dtype
