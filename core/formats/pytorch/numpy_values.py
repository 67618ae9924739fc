"""NumPy's arrays and scalars, whose bytes lie in the pickle itself."""

import math
import re
from typing import Any, NamedTuple

from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.formats.common.stored_tensors import stored_array
from arrayfs.core.formats.pytorch.pickles import Global, Object
from arrayfs.core.io.file import BytesFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.tensor import Flaw, Tensor, check_shape, flawed, item_bits
from arrayfs.core.numeric.dtypes import ml_dtype
from arrayfs.core.runtime.engine import Engine

_DTYPES = {
    "b1": "bool",
    **{f"i{width}": f"int{8 * width}" for width in (1, 2, 4, 8)},
    **{f"u{width}": f"uint{8 * width}" for width in (1, 2, 4, 8)},
    **{f"f{width}": f"float{8 * width}" for width in (2, 4, 8)},
    **{f"c{width}": f"complex{8 * width}" for width in (8, 16)},
}
_NOT_NUMERIC = {"S": "bytes", "U": "string", "O": "object", "M": "datetime64", "m": "timedelta64"}
_MODULE = re.compile(r"numpy\.(_?core\.(multiarray|numeric)|ma\.core)")
_MAKERS = ("_reconstruct", "_frombuffer", "scalar", "_mareconstruct")


class _Described(NamedTuple):
    dtype: Any
    shape: tuple[Any, ...]
    data: Any
    order: tuple[Any, ...]
    """The axes, from the one that varies slowest in `data`."""


def is_numpy(node: Object) -> bool:
    maker = node.maker
    return (
        isinstance(maker, Global)
        and maker.name in _MAKERS
        and bool(_MODULE.fullmatch(maker.module))
    )


def elements_of(node: Object) -> Object | None:
    """The list of the Python objects in an array of them."""
    match node.state:
        case (_, _, _, _, Object(maker=None) as elements):
            return elements
    return None


class NumpyValues:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # A pickle may name the same bytes any number of times, and they are kept only once.
        self._kept: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self._kept.values()))

    def tensor(self, name: str, subject: str, node: Object) -> Tensor:
        with naming(f"tensor {brief(name)}"):
            found = _describe(node)
            shape, (dtype, big_endian) = check_shape(name, found.shape), _dtype(found.dtype)
            if flaw := _flaw(node, dtype):
                kind = "a masked array" if node.maker.name == "_mareconstruct" else "an array"
                reason = f"{subject}: it is {kind} of NumPy's {dtype}, which is not supported"
                return flawed(name, dtype, shape, flaw, reason)
            data = self._bytes(found.data)
            if len(data) != (size := math.prod(shape) * item_bits(dtype) // 8):
                raise Damaged(f"it has {len(data)} bytes, but its shape needs {size}")
        strides, step, engine = [0] * len(shape), 1, self._engine
        for axis in reversed(found.order):
            strides[axis], step = step, step * shape[axis]

        async def open_array() -> Array:
            file = BytesFile(subject, data)
            return stored_array(engine, subject, "pytorch", file, dtype, shape, strides, big_endian)

        return Tensor(name, dtype, shape, open_array)

    def _bytes(self, data: Any) -> bytes:
        match data:
            # Protocol 2 has no bytes, so they are written as text, or as a call if there are none.
            case Object(Global("_codecs", "encode"), (str(text), "latin1")):
                data = text
            case Object(Global("__builtin__" | "builtins", "bytes"), ()):
                return b""
        if not isinstance(data, str | bytes | bytearray):
            raise Damaged("its values are missing")
        if id(data) not in self._kept:
            try:
                self._kept[id(data)] = (
                    data.encode("latin1") if isinstance(data, str) else bytes(data)
                )
            except UnicodeEncodeError:
                raise Damaged("its values are text, not bytes") from None
        return self._kept[id(data)]


def _describe(node: Object) -> _Described:
    order: tuple[Any, ...] | None = None
    match node.maker.name, node.arguments, node.state:
        case "scalar", (dtype, data), _:
            return _Described(dtype, (), data, ())
        case "_frombuffer", (data, dtype, tuple(shape), "K", tuple(given)), _:
            fortran, order = False, given
        case "_frombuffer", (data, dtype, tuple(shape), "C" | "F" as letter, *_), _:
            fortran = letter == "F"
        case "_reconstruct" | "_mareconstruct", _, (1, tuple(shape), dtype, int(flag), data, *_):
            fortran = bool(flag)
        case _:
            # A subclass, such as a quantity with a unit, may wrap the state in its own.
            return _Described(None, (), None, ())
    axes = tuple(range(len(shape)))
    if not all(type(n) is int for n in (*shape, *(order or ()))) or (
        order is not None and tuple(sorted(order)) != axes
    ):
        raise Damaged("its shape or its order of axes makes no sense")
    if order is None:
        return _Described(dtype, shape, data, axes[::-1] if fortran else axes)
    # Here the shape is that of the stored bytes, and `order` transposes them.
    stored_order = tuple(sorted(axes, key=order.__getitem__))
    return _Described(dtype, tuple(shape[axis] for axis in order), data, stored_order)


def _dtype(node: Any) -> tuple[str, bool]:
    """Its name, and whether it is big-endian."""
    match node:
        case Object(Global("numpy", "dtype"), (code, *_), state=(_, str(order), *_)):
            if isinstance(code, str):
                name = _DTYPES.get(code) or _NOT_NUMERIC.get(code[:1]) or f"type {brief(code)}"
                return name, order == ">"
            if (
                isinstance(code, Global)
                and code.module == "ml_dtypes"
                and ml_dtype(code.name) is not None
            ):
                return code.name, order == ">"
        case Object(Global(_, "_convert_to_stringdtype_kwargs")):
            return "string", False
    return "unknown type", False


def _flaw(node: Object, dtype: str) -> Flaw | None:
    if dtype in _NOT_NUMERIC.values():
        return Flaw.NOT_NUMERIC
    is_plain = dtype in _DTYPES.values() or ml_dtype(dtype) is not None
    return None if is_plain and node.maker.name != "_mareconstruct" else Flaw.UNSUPPORTED
