"""What differs between two versions, by key. Shared pages are skipped, and no value is fetched."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal

from arrayfs.core.datasets.btree import BTree, Entry, Ref
from arrayfs.core.datasets.cells import Cells, are_same, unpack_key, unpack_row
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.values import Key


@dataclass(frozen=True, slots=True)
class Difference:
    change: Literal["added", "removed", "changed"]
    key: Key
    old: Cells | None
    new: Cells | None
    old_position: int | None
    """The number of its record in the old version."""
    new_position: int | None

    @property
    def columns(self) -> list[str]:
        """The columns whose values differ."""
        old, new = self.old or {}, self.new or {}
        both = old.keys() & new.keys()
        return [
            name for name in old | new if name not in both or not are_same(old[name], new[name])
        ]


class _Cursor:
    def __init__(self, tree: BTree) -> None:
        self.position = 0
        self._tree = tree
        self._ahead: list[Ref | Entry] = [tree.root] if tree.root else []

    @property
    def top(self) -> Ref | Entry | None:
        return self._ahead[-1] if self._ahead else None

    async def descend(self) -> None:
        ref = self._ahead.pop()
        assert isinstance(ref, Ref)
        (page,) = await self._tree.pages([ref], keep=False)
        items = page.items if ref.height else list(zip(page.keys, page.items, strict=True))
        self._ahead += reversed(items)

    def step(self) -> int:
        """Skips the top item, and returns the position at which it began."""
        item, position = self._ahead.pop(), self.position
        self.position += item.entries if isinstance(item, Ref) else 1
        return position


async def diff(old: Version, new: Version) -> AsyncGenerator[Difference]:
    """Yields the differences in key order. The versions may be of different datasets."""
    left, right = _Cursor(old.table), _Cursor(new.table)
    while left.top or right.top:
        one, other = left.top, right.top
        if one and other and one[0] != other[0]:
            one, other = (one, None) if one[0] < other[0] else (None, other)
        if one and other and one[-1] == other[-1] and type(one) is type(other):
            left.step(), right.step()  # The same digest, or the same row.
        elif isinstance(one, Ref) and not (isinstance(other, Ref) and other.height > one.height):
            await left.descend()
        elif isinstance(other, Ref):
            await right.descend()
        else:
            assert not isinstance(one, Ref)
            before, after = (unpack_row(entry[1]) if entry else None for entry in (one, other))
            positions = left.step() if one else None, right.step() if other else None
            if one and not other:
                yield Difference("removed", unpack_key(one[0]), before, after, *positions)
            elif other and not are_same(before, after):
                change: Literal["added", "changed"] = "changed" if one else "added"
                yield Difference(change, unpack_key(other[0]), before, after, *positions)
