"""From the rows that a user gives to cells. It runs in the user's thread, and refuses at once.

The result shares nothing that the user could still change, such as a list or a small file.
"""

import os
import stat
from collections.abc import Mapping
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import ArrayfsError, BadRequest, NotFound, TooLarge, brief
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.cells import MASK, MEDIA, PLAIN, Cells, LinkRef, Pending, SmallArray
from arrayfs.core.datasets.links import pin_local
from arrayfs.core.datasets.values import Box, Link, Media, Polygon, Row
from arrayfs.core.datasets.volumes import VOLUME_BYTES
from arrayfs.core.model.records.values import encoder_for
from arrayfs.core.stores.sources import local_path

INLINE_BYTES = 512
"""A larger value goes into a volume."""

_ATOMS = frozenset({type(None), bool, int, float})
_SURELY_INLINE = INLINE_BYTES // 4  # Characters.
_encode_array = encoder_for("array")


class RowEncoder:
    """Converts rows to cells. It is not thread-safe."""

    def __init__(self) -> None:
        self._packer = cells.packer()
        self._pending: list[Pending] = []
        self._files = 0
        self._names: set[str] = set()

    def encode(self, row: Row) -> tuple[bytes | Cells, list[Pending]]:
        """Returns the packed row; or its cells, if some of its values must be stored first."""
        if type(row) is not dict and not isinstance(row, Mapping):
            raise BadRequest(f"a row is a dict of columns, not {brief(row)}")
        if not self._names.issuperset(row):
            self._check_names(row)
        pending: list[Pending] = []
        self._pending = pending
        encoded = {}
        for name, value in sorted(row.items()):
            kind = type(value)
            if kind in _ATOMS or (kind is str and len(value) <= _SURELY_INLINE and value.isascii()):
                encoded[name] = value
                continue
            try:
                encoded[name] = self._cell(self._converted(value, 0))
            except ArrayfsError as error:
                raise type(error)(f"the column {brief(name)}: {error}") from error
            except UnicodeEncodeError as error:
                raise BadRequest(f"the column {brief(name)}: its text is not Unicode") from error
        return (encoded if pending else self._packer.pack(encoded)), pending

    def _check_names(self, row: Row) -> None:
        for name in row:
            if not isinstance(name, str) or not name or not _is_unicode(name):
                raise BadRequest(f"the name of a column must be text, not {brief(name)}")
        self._names.update(row)
        if len(self._names) > limits.COLUMNS:
            self._names.clear()
            raise TooLarge(f"there are more columns than the limit of {limits.COLUMNS:,}")

    def _cell(self, value: Any) -> Any:
        """Moves a large value into a volume. A container with files is handled item by item."""
        if type(value) is str:
            data = value.encode()
            return value if len(data) <= INLINE_BYTES else self._store("utf8", PLAIN, data)
        if type(value) is _FileContainer:
            if type(value.items) is list:
                return list(map(self._cell, value.items))
            self._packer.pack(list(value.items))  # Raises for a key that is not Unicode.
            return {name: self._cell(item) for name, item in value.items.items()}
        if type(value) in (list, dict, Box, Polygon):
            data = self._packer.pack(value)
            return value if len(data) <= INLINE_BYTES else self._store("msgpack", PLAIN, data)
        return value

    def _converted(self, value: Any, depth: int) -> Any:
        if type(value) in _ATOMS or type(value) is str:
            return value
        if isinstance(value, Media):
            return self._file(value.data, value.type, MASK if value.mask else MEDIA)
        if isinstance(value, Link):
            return self._file(value, "bytes", PLAIN)
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            return data if len(data) <= INLINE_BYTES else self._store("bytes", PLAIN, data)
        if isinstance(value, list | tuple | Mapping):
            return self._container(value, depth + 1)
        if isinstance(value, Box):
            sides = map(_number, (value.x, value.y, value.width, value.height))
            return Box(*sides, label=_label(value.label))  # type: ignore[misc]
        if isinstance(value, Polygon):
            if any(len(point) != 2 for point in value.points):
                raise BadRequest("each point of a polygon is an x and a y")
            points = [list(map(_number, point)) for point in value.points]
            return Polygon(points, _label(value.label), bool(value.closed))
        if isinstance(value, str):
            return "".join(value)
        if isinstance(value, np.bool_):
            return bool(value)
        if isinstance(value, int | float | np.integer | np.floating):
            return _number(value)
        if hasattr(value, "__array__"):
            return self._array(value)
        hint = "; wrap a file in arrayfs.Media" * (
            isinstance(value, os.PathLike) or hasattr(value, "save")
        )
        raise BadRequest(f"a {type(value).__name__} cannot be stored{hint}")

    def _container(self, value: Any, depth: int) -> Any:
        if depth >= limits.VALUE_NESTING:
            raise TooLarge(f"it is nested deeper than the limit of {limits.VALUE_NESTING}")
        files = self._files
        items: Any
        if isinstance(value, Mapping):
            items = {_name(name): self._converted(item, depth) for name, item in value.items()}
        elif _ATOMS.issuperset(map(type, value)):
            items = list(value)
        else:
            items = [self._converted(item, depth) for item in value]
        return items if files == self._files else _FileContainer(items)

    def _array(self, value: Any) -> SmallArray | Pending:
        try:
            data = _encode_array(value)
        except (TypeError, ValueError) as error:
            raise BadRequest(str(error)) from error
        self._files += 1
        return SmallArray(data) if len(data) <= INLINE_BYTES else self._store("array", PLAIN, data)

    def _file(self, source: Any, type: str, role: int) -> LinkRef | Pending:
        self._files += 1
        try:
            if not isinstance(source, Link):
                return self._store(
                    type, role, source if isinstance(source, bytes) else _read(source)
                )
            if source._pin is not None and source.size is not None:
                return LinkRef(type, role, source.size, source.url, source.offset, source._pin)
            if (path := local_path(source.url)) is not None:
                return pin_local(source, path, type, role)
            return self._store(type, role, source)
        except OSError as error:
            kind = NotFound if isinstance(error, FileNotFoundError) else BadRequest
            raise kind(f"cannot read {error.filename or source}: {error.strerror}") from error

    def _store(self, type: str, role: int, source: bytes | str | Link) -> Pending:
        if not role and isinstance(source, bytes) and len(source) > limits.VALUE_BYTES:
            raise TooLarge(f"it is over the limit of {limits.human_size(limits.VALUE_BYTES)}")
        self._files += 1
        self._pending.append(Pending(type, role, source))
        return self._pending[-1]


class _FileContainer:
    """A list or a dict with files in it, each item of which is therefore a cell."""

    def __init__(self, items: Any) -> None:
        self.items = items


def _read(path: str | os.PathLike[str]) -> bytes | str:
    """The content of a file, or its path if it is large."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not make it wait.
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadRequest(f"{os.fspath(path)} is no regular file")
        if status.st_size > VOLUME_BYTES:
            return os.fspath(path)
        data = os.read(descriptor, status.st_size + 1)
        while len(data) != status.st_size and (more := os.read(descriptor, VOLUME_BYTES)):
            data += more
        return data
    finally:
        os.close(descriptor)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _number(value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    raise BadRequest(f"{brief(value)} is no number")


def _name(name: Any) -> str | int:
    if isinstance(name, str):
        return "".join(name)
    if isinstance(name, int | np.integer) and -(1 << 63) <= name < 1 << 63:
        return int(name)
    raise BadRequest(f"a name or a label is text or an integer, not {brief(name)}")


def _label(label: Any) -> str | int | None:
    return None if label is None else _name(label)
