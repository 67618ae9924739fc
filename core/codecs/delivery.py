"""What native code can make of an array's values as it writes them to their place."""

from functools import lru_cache

from arrayfs.core.native import Delivery, new_cast, new_copy, new_reduction
from arrayfs.core.numeric.dtypes import DType


@lru_cache(256)
def copying(dtype: DType) -> Delivery:
    if dtype.hasobject:
        raise TypeError("references to objects cannot be copied as bytes")
    return new_copy(dtype.itemsize)


@lru_cache(256)
def casting(source: DType, target: DType) -> Delivery | None:
    """With the results of `convert` in `views/cast.py`. None for rare types."""
    if source == target and not source.hasobject:
        return copying(source)
    return new_cast(_name(source), _name(target))


@lru_cache(256)
def reducing(dtype: DType, factors: tuple[int, ...], method: str) -> Delivery | None:
    """With the results of that method in `views/reducers.py`. None for rare types and methods.

    There is also the method "sum", which gives int32.
    """
    return new_reduction(_name(dtype), factors, method)


def _name(dtype: DType) -> str:
    """Such as "u2", for NumPy's own numbers in the machine's byte order."""
    is_plain = dtype.isnative and dtype.type.__module__ == "numpy"
    return f"{dtype.kind}{dtype.itemsize}" if is_plain else ""
