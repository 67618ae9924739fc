"""Rows as the table holds them: msgpack, in which large values and links are references."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgpack

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.datasets.values import Box, Key, Link, Polygon
from arrayfs.core.runtime.buffers import Bytes

Cells: TypeAlias = dict[str, Any]
"""A row whose files are still references, so that nothing had to be fetched to read it."""

PLAIN, MEDIA, MASK = range(3)
"""A value's role. If PLAIN, its type is utf8, bytes, array or msgpack; else a file extension."""
DIGEST_BYTES = 32
ID_BYTES = 16
TEXT_KEYS = b"\1"
"""The prefix of every packed text key. It sorts after every integer key."""

_BIAS = 1 << 63
_BIG_INTEGER = 6
SCALAR_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "bool",
    int: "int",
    float: "float",
    str: "utf8",
    bytes: "bytes",
    Box: "box",
    Polygon: "polygon",
}


@dataclass(slots=True)
class BlobRef:
    """Refers to a value in a volume. Two are equal if their content is, wherever it lies."""

    type: str
    role: int
    size: int
    digest: bytes
    volume: bytes = field(compare=False)
    offset: int = field(compare=False)

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.size)

    def is_sound(self) -> bool:
        sizes = len(self.digest), len(self.volume)
        has_ids = type(self.digest) is type(self.volume) is bytes
        return has_ids and sizes == (DIGEST_BYTES, ID_BYTES) and _is_sound_file(self)


@dataclass(slots=True)
class LinkRef:
    """Refers to a range of a file outside the dataset, with a pin that shows if it has changed."""

    type: str
    role: int
    size: int
    url: str
    offset: int
    pin: bytes | str
    """The SHA-256 of the range, or else the stamp of the whole file."""

    def is_sound(self) -> bool:
        return type(self.url) is str and type(self.pin) in (bytes, str) and _is_sound_file(self)


@dataclass(slots=True)
class SmallArray:
    data: bytes


@dataclass(slots=True)
class Pending:
    """A value on its way into a dataset. Its row can be packed once it has its `cell`."""

    type: str
    role: int
    source: bytes | str | Link
    """A `str` is the path of a file that is too large to hold in memory."""
    digest: bytes = b""
    cell: BlobRef | LinkRef | None = None


def _is_sound_file(cell: BlobRef | LinkRef) -> bool:
    return (
        type(cell.size) is type(cell.offset) is type(cell.role) is int
        and min(cell.size, cell.offset) >= 0
        and cell.size + cell.offset <= limits.FILE_BYTES
        and cell.type.isalnum()
        and cell.type.isascii()
        and type(cell.type) is str
    )


FILES = (BlobRef, LinkRef, SmallArray)
_CLASSES: dict[int, Any] = {1: BlobRef, 2: LinkRef, 3: SmallArray, 4: Box, 5: Polygon}
_CODES = {
    kind: (code, [each.name for each in dataclasses.fields(kind)])
    for code, kind in _CLASSES.items()
}


def _extension(value: Any) -> Any:
    if type(value) is int:
        return msgpack.ExtType(_BIG_INTEGER, b"%d" % value)
    if type(value) is Pending:
        value = value.cell
    code, names = _CODES[type(value)]
    return msgpack.ExtType(code, msgpack.packb([getattr(value, name) for name in names]))


def _from_extension(code: int, data: bytes) -> Any:
    if code == _BIG_INTEGER:
        return int(data)
    value = _CLASSES[code](*msgpack.unpackb(data))
    if code <= 2 and not value.is_sound():
        raise ValueError(f"the reference {brief(value)} is malformed")
    return value


def packer() -> Any:
    """A reusable packer, which is quicker than `pack` for many values but not thread-safe."""
    return msgpack.Packer(default=_extension)


def pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_extension))


def unpack(data: Bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False, ext_hook=_from_extension)
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise Damaged(f"a malformed value: {brief(error, 200)}") from error


def unpack_row(data: Bytes) -> Cells:
    cells = unpack(data)
    if type(cells) is not dict:
        raise Damaged(f"a row must be a map, not {brief(cells)}")
    return cells


def pack_key(key: Key) -> bytes:
    """Bytes that sort as keys do."""
    if isinstance(key, str):
        return TEXT_KEYS + key.encode()
    return (key + _BIAS).to_bytes(9, "big")


def unpack_key(data: bytes) -> Key:
    if data[:1] == TEXT_KEYS:
        return data[1:].decode(errors="replace")
    return int.from_bytes(data, "big") - _BIAS


def files_in(cell: Any, depth: int = 0) -> Iterator[BlobRef | LinkRef | SmallArray]:
    if type(cell) in FILES:
        yield cell
    elif type(cell) in (dict, list):
        if depth > limits.VALUE_NESTING:
            raise Damaged(f"a value is nested deeper than the limit of {limits.VALUE_NESTING}")
        for item in cell.values() if type(cell) is dict else cell:
            if type(item) not in SCALAR_TYPES:
                yield from files_in(item, depth + 1)


def holds_files(cell: Any) -> bool:
    """Whether `cell` is a list or a dict with files in it, and so cannot be shown as one file."""
    return type(cell) in (dict, list) and any(files_in(cell))


def flatten(cells: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """The columns that a row has as a record: name, cell, and whether it is a sequence."""
    for name, cell in cells.items():
        if not holds_files(cell):
            yield f"{prefix}{name}", cell, False
        elif type(cell) is list and not any(map(holds_files, cell)):
            yield f"{prefix}{name}", cell, True
        else:
            items = cell if type(cell) is dict else dict(enumerate(cell))
            yield from flatten(items, f"{prefix}{name}/")


def type_of(cell: Any) -> str:
    if type(cell) in (BlobRef, LinkRef):
        return str(cell.type)
    return "array" if type(cell) is SmallArray else SCALAR_TYPES.get(type(cell), "msgpack")


def describe(cell: Any, depth: int = 0) -> Any:
    """The cell as plain data: each reference, box or polygon becomes a dict that describes it."""
    if type(cell) in (dict, list):
        if depth > limits.VALUE_NESTING:
            raise Damaged(f"a value is nested deeper than the limit of {limits.VALUE_NESTING}")
        if type(cell) is list:
            return [describe(item, depth + 1) for item in cell]
        return {name: describe(item, depth + 1) for name, item in cell.items()}
    if type(cell) in (Box, Polygon):
        fields = {name: getattr(cell, name) for name in _CODES[type(cell)][1]}
        if "points" in fields:
            fields["points"] = list(map(list, cell.points))
        return {"type": type_of(cell)} | fields
    if type(cell) is SmallArray:
        return {"type": "array", "size": len(cell.data)}
    if type(cell) not in FILES:
        return cell
    facts = {"type": cell.type, "size": cell.size} | ({"mask": True} if cell.role == MASK else {})
    if type(cell) is BlobRef:
        return facts | {"sha256": cell.digest.hex()}
    return facts | {"link": cell.url, "offset": cell.offset}


def are_same(one: Any, other: Any) -> bool:
    """Stricter than `==`, to which 1 is 1.0 and True, and NaN is not itself."""
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return one.keys() == other.keys() and all(are_same(one[k], other[k]) for k in one)
    if type(one) is list:
        return len(one) == len(other) and all(map(are_same, one, other))
    return bool(one == other) if type(one) is BlobRef else pack(one) == pack(other)
