"""Flax's msgpack file, in which T5X and older Orbax keep the arrays that have no zarr folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.codecs.metadata import msgpack_guards
from arrayfs.core.formats.common.stored_tensors import stored_array
from arrayfs.core.io.file import BytesFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.tensor import Flaw, Tensor, check_count, check_shape, flawed
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

_ARRAY, _SCALAR = 1, 3
_DEEPEST = 100
_LONGEST_NAME = 4096
_PLACEHOLDER = "PLACEHOLDER://"
_DTYPE = re.compile(
    r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(64|128)|float8_e4m3fn|float8_e5m2"
)


@dataclass
class Aggregate:
    tensors: list[Tensor] = field(default_factory=list)
    elsewhere: list[str] = field(default_factory=list)
    """The names of the zarr arrays that it points to."""
    t5x_version: int | None = None


def is_msgpack_map(head: Bytes) -> bool:
    return bool(head) and (0x80 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF))


def parse_aggregate(engine: Engine, subject: str, format: str, data: Bytes) -> Aggregate:
    import msgpack

    tree, found = _unpack(data), Aggregate()
    match tree:
        case {"version": int(version), "optimizer": dict(optimizer)}:
            found.t5x_version, tree = version, optimizer
    for name, leaf in _leaves(tree, "", 0):
        check_count(len(found.tensors) + len(found.elsewhere))
        match leaf:
            case msgpack.ExtType(code=code) if code in (_ARRAY, _SCALAR):
                found.tensors.append(_tensor(engine, subject, format, name, _unpack(leaf.data)))
            case bool() | int() | float():
                number = np.asarray(leaf)
                triple = [[], number.dtype.name, number.tobytes()]
                found.tensors.append(_tensor(engine, subject, format, name, triple))
            case str() if leaf.startswith(_PLACEHOLDER):
                found.elsewhere.append(leaf.removeprefix(_PLACEHOLDER))
            case {"kvstore": {"path": str(path)}}:
                found.elsewhere.append(path.rstrip("/").rpartition("/")[2])
    return found


def _unpack(data: Bytes) -> Any:
    import msgpack

    try:
        return msgpack.unpackb(data, **msgpack_guards(len(data)))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Damaged(f"not valid msgpack: {str(error) or type(error).__name__}") from error


def _leaves(node: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST or len(name) > _LONGEST_NAME:
        raise TooLarge(f"it is over the limit of {_DEEPEST} levels, or {_LONGEST_NAME} a name")
    if type(node) is list:
        children: Any = enumerate(node)
    elif isinstance(node, dict) and not {"driver", "kvstore"} <= node.keys():
        children = node.items()
    else:
        yield name, node
        return
    for key, child in children:
        yield from _leaves(child, f"{name}.{key}" if depth else str(key), depth + 1)


def _tensor(engine: Engine, file: str, format: str, name: str, triple: Any) -> Tensor:
    subject = f"{file}, tensor {brief(name)}"
    match triple:
        case [list(shape), str(dtype), bytes(data)] if all(type(n) is int for n in shape):
            sizes = check_shape(name, shape)
        case _:
            raise Damaged(f"tensor {brief(name)} is not a shape, a dtype and bytes")
    if not _DTYPE.fullmatch(dtype):
        reason = f"{subject}: the dtype {brief(dtype)} is not supported"
        return flawed(name, dtype[:40], sizes, Flaw.UNSUPPORTED, reason)

    async def open_array() -> Array:
        return stored_array(engine, subject, format, BytesFile(subject, data), dtype, sizes)

    tensor = Tensor(name, dtype, sizes, open_array)
    if tensor.size != len(data):
        raise Damaged(f"tensor {brief(name)} has {len(data)} bytes; its shape needs {tensor.size}")
    return tensor
