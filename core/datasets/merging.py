"""Applying the edit of a row to what the table has, and keeping the manifest's counts true."""

from collections import Counter
from typing import TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge, brief
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.cells import SCALAR_TYPES, Cells, Linked, Stored
from arrayfs.core.datasets.documents import Manifest

SET, UPDATE, DELETE = range(3)
Edit: TypeAlias = tuple[int, bytes]
"""One of those, and a packed row."""

_SCALARS = frozenset(SCALAR_TYPES)
_FLAT = _SCALARS | {Stored}
_SHAPES = 4096


def updated(old: bytes, new: bytes) -> bytes:
    """The columns of both rows; where both have one, that of `new`."""
    before, after = cells.unpack_row(old), cells.unpack_row(new)
    return (
        new if before.keys() <= after.keys() else cells.pack(dict(sorted((before | after).items())))
    )


def applied(old: bytes | None, edit: Edit | None) -> bytes | None:
    if edit is None or edit[0] == DELETE:
        return None
    return updated(old, edit[1]) if edit[0] == UPDATE and old is not None else edit[1]


class Merger:
    def __init__(self, parent: Manifest, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._next = Manifest(stored_bytes=parent.stored_bytes, linked_bytes=parent.linked_bytes)
        self._counts = Counter(
            {(name, kind): n for name, kinds in parent.columns.items() for kind, n in kinds.items()}
        )
        self._shapes: dict[tuple[tuple[str, ...], tuple[type, ...]], int] = {}
        """Rows of nothing but small values are counted whole, which is several times as fast."""

    def merge(self, old: bytes | None, edit: Edit | None) -> bytes | None:
        new = applied(None if self._overwrite else old, edit)
        if new == old:
            return old
        if new is not None and len(new) > limits.ROW_BYTES:
            limit = limits.human_size(limits.ROW_BYTES)
            raise TooLarge(
                f"the small values and references of a row are over the limit of {limit}"
            )
        before = None if old is None else cells.unpack_row(old)
        after = None if new is None else cells.unpack_row(new)
        if before is None:
            self._next.added_rows += 1
        elif after is None:
            self._next.removed_rows += 1
        elif cells.are_same(before, after):
            return old
        else:
            self._next.changed_rows += 1
        if before is not None:
            self._count(before, -1)
        if after is not None:
            self._count(after, 1)
        return new

    def manifest(self) -> Manifest:
        self._count_shapes()
        for (name, kind), count in sorted((+self._counts).items()):
            self._next.columns.setdefault(name, {})[kind] = count
        if len(self._next.columns) > limits.COLUMNS:
            raise TooLarge(f"there are more columns than the limit of {limits.COLUMNS:,}")
        return self._next

    def _count(self, row: Cells, step: int) -> None:
        kinds = tuple(map(type, row.values()))
        if _SCALARS.issuperset(kinds):
            shape = tuple(row), kinds
            self._shapes[shape] = self._shapes.get(shape, 0) + step
            if len(self._shapes) > _SHAPES:
                self._count_shapes()
            return
        if _FLAT.issuperset(kinds):
            for name, cell in row.items():
                self._counts[name, SCALAR_TYPES.get(type(cell)) or cell.type] += step
                if type(cell) is Stored:
                    self._next.stored_bytes += step * cell.size
            return
        names = set()
        for name, cell, is_sequence in cells.flatten(row):
            if name in names:
                raise BadRequest(f"a row has two values that would both be called {brief(name)}")
            names.add(name)
            if is_sequence:
                types = set(map(cells.type_of, cell))
                kind = f"{types.pop() if len(types) == 1 else 'mixed'}[]"
            else:
                kind = "[]" if cell == [] else cells.type_of(cell)
            self._counts[name, kind] += step
            for item in cell if is_sequence else (cell,):
                if type(item) is Stored:
                    self._next.stored_bytes += step * item.size
                elif type(item) is Linked:
                    self._next.linked_bytes += step * item.size

    def _count_shapes(self) -> None:
        for (names, kinds), count in self._shapes.items():
            for name, kind in zip(names, kinds, strict=True):
                self._counts[name, SCALAR_TYPES[kind]] += count
        self._shapes.clear()
