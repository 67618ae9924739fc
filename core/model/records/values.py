"""Types of values: how each is encoded and decoded, and which file shows it."""

import base64
import json
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.codecs.metadata import msgpack_guards
from arrayfs.core.codecs.npy import npy_header
from arrayfs.core.numeric.dtypes import DType, little_endian
from arrayfs.core.runtime.buffers import Bytes

_MEDIA = re.compile(r"jpe?g|png|gif|webp|bmp|tiff?|avif|mp4|webm|mkv|mov|avi|wav|mp3|flac|ogg|opus")
_WITH_ARGUMENTS = re.compile(r"(\w+)\((.*)\)")
_DTYPE = re.compile(r"[<>|=]?[biufcSUVMm][0-9]{1,8}(\[\w{1,12}\])?|[a-z]+[0-9]{0,3}")

_npy_header = lru_cache(256)(npy_header)
_INT_BYTES = 16


@dataclass(frozen=True)
class ValueType:
    extension: str
    decode: Callable[[Bytes], Any] = bytes
    """From stored bytes to what Python gets. Raises Damaged."""
    numeric: bool = False
    """Whether it may decode to numbers, so that a column of it may be an array."""
    dtype: DType | None = None
    """The element type of that array, if the value type alone determines it."""
    is_opaque: bool = False
    """Whether it is a file as somebody gave it, which is not decoded whatever its extension."""

    @property
    def is_converted(self) -> bool:
        """Whether its file differs from the stored bytes."""
        return self.extension in ("json", "npy") and not self.is_opaque

    def show(self, data: Bytes) -> Bytes:
        """The content of its file."""
        parts = self.show_in_parts(data)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def show_in_parts(self, data: Bytes) -> tuple[Bytes, ...]:
        """Like `show`, but in parts, which saves a copy for a caller who joins them with others."""
        if not self.is_converted:
            return (data,)
        value = self.decode(data)
        if self.extension == "npy":
            array = value.astype(little_endian(value.dtype), copy=False)
            return _npy_header(array.shape, array.dtype), array.tobytes()
        if type(value) is int:
            return (b"%d\n" % value,)
        return (json.dumps(jsonable(value), ensure_ascii=False).encode() + b"\n",)


def jsonable(value: Any, depth: int = 0) -> Any:
    """What strict JSON can hold: bytes become base64, and NaN and the infinities text."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | np.generic):
        return jsonable(value.tolist(), depth)
    if isinstance(value, msgpack.Timestamp):
        return value.to_unix()
    _check_depth(depth)
    if isinstance(value, dict):
        return {jsonable(key, depth + 1): jsonable(item, depth + 1) for key, item in value.items()}
    return [jsonable(item, depth + 1) for item in value]


def _check_depth(depth: int) -> None:
    if depth > limits.VALUE_NESTING:
        raise Damaged(f"it is nested deeper than the limit of {limits.VALUE_NESTING}")


def decode_text(data: Bytes) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise Damaged(f"not UTF-8 text: {error}") from error


def decode_msgpack(data: Bytes) -> Any:
    try:
        return msgpack.unpackb(
            data,
            strict_map_key=False,
            ext_hook=lambda _, content: content,
            **msgpack_guards(len(data)),
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Damaged(f"not valid msgpack: {str(error)[:200] or type(error).__name__}") from error


def _decode_int(data: Bytes, signed: bool, width: int | None = None, order: Any = "little") -> int:
    if len(data) > _INT_BYTES or width not in (None, len(data)):
        raise Damaged(f"{len(data)} bytes are no integer of {width or f'up to {_INT_BYTES}'} bytes")
    return int.from_bytes(data, order, signed=signed)


def _array_of(dtype: object, shape: object, data: object) -> NDArray[Any]:
    if not (isinstance(dtype, str) and _DTYPE.fullmatch(dtype)):
        raise Damaged(f"an array has the unknown element type {brief(dtype)}")
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise Damaged(f"an array has the bad shape {brief(shape)}")
    if len(shape) > limits.RANK or not isinstance(data, bytes | memoryview):
        raise Damaged("an array has too many axes, or no bytes for its elements")
    try:
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise Damaged(
            f"{len(data)} bytes are no array of {dtype} and shape {brief(shape)}: {error}"
        ) from error


def _decode_array(data: Bytes) -> NDArray[Any]:
    # Granular 0.7 and 0.8.0 put a header's length first. An array's bytes begin 93 a3 or so.
    if data[:1] == b"\x93" and data[1:2] != b"\0":
        return _array_of(*decode_msgpack(data))
    end = 4 + int.from_bytes(data[:4], "little")
    header = decode_msgpack(data[4:end])
    if not isinstance(header, list) or len(header) != 2:
        raise Damaged("an array lacks its type and shape")
    return _array_of(header[0], header[1], bytes(data[end:]))


def _restore_arrays(node: Any, depth: int = 0) -> Any:
    _check_depth(depth)
    if isinstance(node, list):
        if len(node) == 4 and node[0] == "_" and isinstance(node[3], bytes):
            return _array_of(*node[1:])
        return [_restore_arrays(item, depth + 1) for item in node]
    if isinstance(node, dict):
        return {key: _restore_arrays(item, depth + 1) for key, item in node.items()}
    return node


def _integer(dtype: str, **layout: Any) -> ValueType:
    return ValueType("json", partial(_decode_int, **layout), True, np.dtype(dtype))


BYTES = ValueType("bin")
_TREE = ValueType("bin", lambda data: _restore_arrays(decode_msgpack(data)))
_UNSIGNED = _integer("int64", signed=False)
_TYPES = {
    "utf8": ValueType("txt", decode_text),
    "msgpack": ValueType("json", decode_msgpack, numeric=True),
    "int": _integer("int64", signed=True),
    "i64": _integer("int64", signed=True, width=8),
    "u64": _integer("uint64", signed=False, width=8),
    "array": ValueType("npy", _decode_array, numeric=True),
    "tree": _TREE,
    "arraytree": _TREE,
}


def type_named(name: str, *, unsigned: bool = False) -> ValueType:
    """Granular's type of that name; any other stands for its stored bytes.

    With `unsigned`, the type `int` has no sign, as in Granular's oldest layout.
    """
    if found := _WITH_ARGUMENTS.fullmatch(name):
        name, arguments = found[1], [word.strip() for word in found[2].split(",") if word.strip()]
        if arguments and name in ("int", "array"):
            return _with_arguments(name, arguments)
    if _MEDIA.fullmatch(name):
        return ValueType("jpg" if name == "jpeg" else name)
    return _UNSIGNED if unsigned and name == "int" else _TYPES.get(name, BYTES)


def _with_arguments(name: str, arguments: list[str]) -> ValueType:
    """Granular 0.6 wrote `int(4,big)` and `array(float32,2,3)`."""
    first, *rest = arguments
    number = re.compile("[0-9]{1,18}").fullmatch
    if name == "int" and number(first) and rest in ([], ["little"], ["big"]):
        dtype = "uint64" if int(first) >= 8 else "int64"
        return _integer(dtype, signed=False, width=int(first), order="".join(rest) or "little")
    if name == "array" and all(map(number, rest)):
        shape = [int(size) for size in rest]
        return ValueType("npy", lambda data: _array_of(first, shape, bytes(data)), numeric=True)
    return BYTES


def _bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"bytes are needed, not {type(value).__name__}; or pass an encoder")
    return bytes(value)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"text is needed, not {type(value).__name__}")
    return value.encode()


def _int(value: Any) -> bytes:
    """Leaves room for the sign: Granular reads negative integers, though it cannot write them."""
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
    """The encoder of a type. Media and unknown types must be given as bytes."""
    return _ENCODERS.get(name, _bytes)
