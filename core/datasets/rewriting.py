"""A new tree from an old one and sorted edits, in one pass and in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import trio

from arrayfs.core.base.limits import KiB
from arrayfs.core.datasets.tree import Page, Ref, Tree, encode_page
from arrayfs.core.datasets.volumes import VolumeWriter, digest_of

T = TypeVar("T")
Merge: TypeAlias = Callable[[bytes | None, T | None], bytes | None]
"""From a key's old value and its edit to its new value. None stands for there being none."""

# Small, because changing one row writes a page of each height. Pages share volumes, and are
# fetched in larger blocks, so that costs no requests.
_LEAF_BYTES = 4 * KiB
_CHILDREN = 64


async def rewrite(
    tree: Tree,
    edits: Iterator[tuple[bytes, T]],
    merge: Merge[T],
    writer: VolumeWriter,
    *,
    everywhere: bool = False,
) -> Ref | None:
    """With `everywhere`, `merge` is also asked about the keys that have no edit."""
    work = _Rewriting(tree, edits, merge, writer, everywhere)
    if tree.root:
        await work.visit(tree.root, None)
    else:
        await work.merge_leaf(None, None)
    root = await work.finish()
    await writer.finish()
    return root


class _Rewriting(Generic[T]):
    def __init__(
        self,
        tree: Tree,
        edits: Iterator[tuple[bytes, T]],
        merge: Merge[T],
        writer: VolumeWriter,
        everywhere: bool,
    ) -> None:
        self._tree = tree
        self._edits = edits
        self._next = next(edits, None)
        self._merge = merge
        self._writer = writer
        self._everywhere = everywhere
        self._pending: dict[int, list[Any]] = defaultdict(list)
        """What is to go into the next page of each height. Lower ones come later in key order."""
        self._leaf_bytes = 0

    async def visit(self, ref: Ref, stop: bytes | None) -> None:
        """Deal with the keys below `stop`, for which `ref` stands."""
        if self._everywhere or (self._next and (stop is None or self._next[0] < stop)):
            (page,) = await self._tree.pages([ref], keep=False)
            if ref.height:
                for child, end in zip(page.items, [*page.keys[1:], stop], strict=True):
                    await self.visit(child, end)
            else:
                await self.merge_leaf(page, stop)
            old = page.items if ref.height else list(zip(page.keys, page.items, strict=True))
            if self._pending[ref.height] != old:
                await self._flush(ref.height)
                return
            self._pending[ref.height], self._leaf_bytes = [], 0
        await self._add_page(ref)

    async def merge_leaf(self, page: Page | None, stop: bytes | None) -> None:
        keys, values = (page.keys, page.items) if page else ([], [])
        at, merge = 0, self._merge
        while True:
            edit = self._next if self._next and (stop is None or self._next[0] < stop) else None
            if at < len(keys) and (edit is None or keys[at] < edit[0]):
                key, value = keys[at], merge(values[at], None) if self._everywhere else values[at]
                at += 1
            elif edit:
                key, old = edit[0], None
                if at < len(keys) and keys[at] == key:
                    old, at = values[at], at + 1
                value, self._next = merge(old, edit[1]), next(self._edits, None)
            else:
                return
            if value is not None:
                self._pending[0].append((key, value))
                self._leaf_bytes += len(key) + len(value)
                if self._leaf_bytes > 2 * _LEAF_BYTES and len(self._pending[0]) > 1:
                    await self._emit(0, self._count_within(_LEAF_BYTES))

    async def finish(self) -> Ref | None:
        height = 0
        while any(self._pending.values()):
            top = max(level for level, items in self._pending.items() if items)
            if height == top > 0 and len(self._pending[top]) == 1:
                return Ref(*self._pending[top][0])
            await self._flush(height)
            height += 1
        return None

    def _count_within(self, size: int) -> int:
        for count, (key, value) in enumerate(self._pending[0]):
            if (size := size - len(key) - len(value)) < 0:
                return max(1, count)
        return len(self._pending[0])

    async def _flush(self, height: int) -> None:
        """What is too much for a page is halved, so that growing leaves no page near empty."""
        if height and len(self._pending[height]) > _CHILDREN:
            await self._emit(height, len(self._pending[height]) // 2)
        elif not height and self._leaf_bytes > _LEAF_BYTES:
            await self._emit(0, self._count_within(self._leaf_bytes // 2))
        if self._pending[height]:
            await self._emit(height, len(self._pending[height]))

    async def _emit(self, height: int, count: int) -> None:
        items = self._pending[height][:count]
        del self._pending[height][:count]
        if height:
            count = sum(item.entries for item in items)
        else:
            self._leaf_bytes -= sum(len(key) + len(value) for key, value in items)
        data = encode_page(height, items)
        volume, offset = await self._writer.add(data)
        ref = Ref(items[0][0], count, height, volume, offset, len(data), digest_of(data))
        await self._add_page(ref)

    async def _add_page(self, ref: Ref) -> None:
        siblings = self._pending[ref.height + 1]
        siblings.append(ref)
        if len(siblings) >= 2 * _CHILDREN:
            await self._emit(ref.height + 1, _CHILDREN)
            await trio.lowlevel.checkpoint()
