"""Tensors as views of storages, which each of PyTorch's two formats keeps in its own way."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.formats.common.stored_tensors import StoredBytes, stored_array
from arrayfs.core.formats.pytorch.numpy_values import NumpyValues, is_numpy
from arrayfs.core.formats.pytorch.pickles import Global, Object, Persistent
from arrayfs.core.formats.pytorch.state_dict import Leaf, Opaque, StateDict
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.model.tensor import (
    Checksum,
    Flaw,
    Tensor,
    check_shape,
    flawed,
    item_bits,
)
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.views.elementwise import Elementwise

PARSED_GROWTH = 30
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}
_QUANTIZED = {"QInt32": "int32"} | dict.fromkeys(
    ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"), "uint8"
)
_DTYPES = {
    *_STORAGES.values(),
    *("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}
_DENSE = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class Storages(ABC):
    def __init__(self, engine: Engine, file: File, big_endian: bool = False) -> None:
        self._engine = engine
        self._file = file
        self._big_endian = big_endian

    @abstractmethod
    def size(self, key: str) -> int:
        """In bytes. Raises Damaged if there is no such storage."""

    @abstractmethod
    async def open(self, key: str) -> File:
        """The bytes of a storage."""

    def checksums(self, key: str, of_data: bool) -> list[Checksum]:
        return []

    def manifest(self, root: Any, pickle_size: int, checksums: Sequence[Checksum] = ()) -> Manifest:
        """`root` is the parsed pickle."""
        tree, arrays = StateDict(root, pickle_size), NumpyValues(self._engine)
        tensors = [self._leaf(name, leaf, arrays) for name, leaf in tree.tensors.items()]
        # transformers requires this metadata in a safetensors file that is converted from it.
        carried = {"format": "pt"}
        return Manifest(TensorTable.of(tensors, arrays.size), tree.values, carried, checksums)

    def _leaf(self, name: str, leaf: Leaf, arrays: NumpyValues) -> Tensor:
        subject = f"{self._file.name}, tensor {brief(name)}"
        match leaf:
            case Opaque(kind, length):
                reason = f"{subject}: it is Python's {kind}, not an array"
                return flawed(name, kind, (length,), Flaw.NOT_NUMERIC, reason)
            case Persistent((_, _, _, _, count, *view)):
                if view and isinstance(view[0], tuple) and len(view[0]) == 3:
                    count = view[0][2]
                whole = Object(Global("torch._utils", _DENSE[0]), (leaf, 0, (count,), (1,)))
                return self._tensor(name, subject, whole)
            case Object() if is_numpy(leaf):
                return arrays.tensor(name, subject, leaf)
            case Object():
                return self._tensor(name, subject, leaf)
        reason = f"{subject}: it refers to something outside the pickle that is no storage"
        return flawed(name, "unknown", (), Flaw.UNSUPPORTED, reason)

    def _tensor(self, name: str, subject: str, call: Object) -> Tensor:
        if call.maker.name not in _DENSE:
            kind = call.maker.name.removeprefix("_rebuild_").replace("njt", "nested_tensor")[:40]
            reason = f"{subject}: it is a {kind}, not a plain array"
            return flawed(name, kind, (), Flaw.UNSUPPORTED, reason)
        with naming(f"tensor {brief(name)}"):
            match call.arguments:
                case (
                    Persistent(("storage", Global(_, kind), str(key), _, int(count), *view)),
                    offset,
                    tuple(shape),
                    tuple(strides),
                    *rest,
                ) if len(shape) == len(strides) and _are_sizes((offset, count, *shape, *strides)):
                    pass
                case _:
                    raise Damaged("its storage, offset, shape or strides make no sense")
            shape = check_shape(name, shape)
            dtype = stored = _STORAGES.get(kind.removesuffix("Storage"), kind)
            offset += _view_start(view)
            if call.maker.name.endswith("v3"):
                if len(rest) < 3 or not isinstance(rest[2], Global):
                    raise Damaged("its dtype is missing")
                dtype = rest.pop(2).name
            if dtype not in _DTYPES or stored not in _DTYPES:
                reason = f"{subject}: the dtype {brief(dtype)} is not supported"
                return flawed(name, dtype[:40], shape, Flaw.UNSUPPORTED, reason)
            width, size = item_bits(dtype) // 8, self.size(key)
            if size < (stated := count * item_bits(stored) // 8):
                raise Damaged(f"its storage {brief(key)} is truncated: {size} of {stated} bytes")
            last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            part = range(offset * width, (offset + last + 1) * width) if all(shape) else range(0)
            if part.stop > size:
                raise Damaged(f"it reaches byte {part.stop} of a storage of {size}")
        flags = [key for key, on in _flags(rest[2:]) if on and key in ("conj", "neg")]
        whole = part == range(size)
        of_data = whole and _is_c_order(shape, strides) and not (flags or self._big_endian)
        checksums = self.checksums(key, of_data)

        async def open_array() -> Array:
            engine = self._engine
            file = StoredBytes(engine, await self.open(key), part)
            array = stored_array(
                engine, subject, "pytorch", file, dtype, shape, strides, self._big_endian
            )
            return Elementwise(array, array.dtype, partial(_resolve, flags)) if flags else array

        return Tensor(name, dtype, shape, open_array, checksums=checksums)


def element_bytes(kind: str) -> int:
    """The width of an element of the storage class `kind`."""
    if (dtype := (_STORAGES | _QUANTIZED).get(kind.removesuffix("Storage"))) is None:
        raise Damaged(f"the storage type {brief(kind)} is not supported")
    return item_bits(dtype) // 8


def _view_start(view: Sequence[Any]) -> int:
    """Before PyTorch 0.4, a storage could be a part of another, from this element on."""
    match view:
        case [] | [None]:
            return 0
        case [(_, int(start), _)] if _are_sizes([start]):
            return start
    raise Damaged("its view of a storage makes no sense")


def _are_sizes(numbers: Sequence[Any]) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 59 for number in numbers)


def _is_c_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )


def _flags(arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    return arguments[0].pairs[:8] if arguments and isinstance(arguments[0], Object) else []


def _resolve(flags: Sequence[str], values: NDArray[Any], out: NDArray[Any]) -> None:
    """PyTorch conjugates and negates lazily, and saves the values from before."""
    out[...] = values
    if "conj" in flags and out.dtype.kind == "c":
        np.conjugate(out, out=out)
    if "neg" in flags and out.dtype.kind != "b":
        out[...] = -out
