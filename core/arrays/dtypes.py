"""Element types: NumPy's and ml_dtypes', always little-endian once decoded."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

ML_DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in ml_dtypes.__all__
    if name.startswith(("bfloat", "float", "int", "uint"))
}
_ML_TYPES = {dtype.type for dtype in ML_DTYPES.values()}


def is_ml(dtype: DType) -> bool:
    return dtype.type in _ML_TYPES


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
    return dtype if is_ml(dtype) else dtype.newbyteorder("=")


def describe_dtype(dtype: DType) -> str | list[Any]:
    """A name such as `uint16`; for text a type string; for a structure its list of fields."""
    if dtype.names:
        return [_describe_field(name, dtype[name]) for name in dtype.names]
    return dtype.str if dtype.kind in "SUV" and not is_ml(dtype) else dtype.name


def _describe_field(name: str, dtype: DType) -> list[Any]:
    base = dtype.base
    described = describe_dtype(base) if base.names or is_ml(base) else base.str
    return [name, described, list(dtype.shape)] if dtype.shape else [name, described]
