"""From Python values to the stored bytes of Granular's types."""

import operator
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

_INT_BYTES = 16


def _bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"bytes are needed, not {type(value).__name__}; or pass an encoder")
    return bytes(value)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"text is needed, not {type(value).__name__}")
    return value.encode()


def _int(value: Any) -> bytes:
    """With room for the sign, which Granular reads although it cannot write it."""
    number = operator.index(value)
    size = max(number, ~number).bit_length() // 8 + 1
    return number.to_bytes(min(size, _INT_BYTES), "little", signed=True)


def _array_parts(value: Any) -> tuple[str, tuple[int, ...], bytes]:
    array = np.asarray(value)
    if array.dtype.kind not in "biufcSUMm" or np.dtype(array.dtype.str) != array.dtype:
        raise TypeError(f"an array of {array.dtype} cannot be stored; view it as a plain type")
    return array.dtype.str, array.shape, array.tobytes()


def _scalar(value: Any) -> Any:
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError(f"msgpack cannot hold {type(value).__name__}")


def _leaf(value: Any) -> Any:
    return ("_", *_array_parts(value)) if isinstance(value, np.ndarray) else _scalar(value)


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "bytes": _bytes,
    "utf8": _text,
    "int": _int,
    "i64": lambda value: operator.index(value).to_bytes(8, "little", signed=True),
    "u64": lambda value: operator.index(value).to_bytes(8, "little"),
    "msgpack": lambda value: msgpack.packb(value, default=_scalar),
    "array": lambda value: msgpack.packb(_array_parts(value)),
    "tree": lambda value: msgpack.packb(value, default=_leaf),
}


def encoder_for(name: str) -> Callable[[Any], bytes]:
    """Media, and types that we do not know, are given as their bytes."""
    return _ENCODERS.get(name, _bytes)
