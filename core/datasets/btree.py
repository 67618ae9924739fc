"""An immutable B-tree of bytes, which is both the table of rows and the index of content.

A page names its children by place and by digest, so versions share the pages that they have in
common, and a version's hash covers every one of them.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import msgpack
import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.base.limits import KiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs import compression
from arrayfs.core.datasets.cells import DIGEST_BYTES, ID_BYTES
from arrayfs.core.datasets.volumes import StoredVolume, VolumeWriter, digest_of
from arrayfs.core.io.folder import Folder
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

Entry: TypeAlias = tuple[bytes, bytes]

_HIGHEST = 16
_ITEM_OVERHEAD = 120
_FIELD_TYPES = (bytes, int, int, bytes, int, int, bytes)
T = TypeVar("T")
Merge: TypeAlias = Callable[[bytes | None, T | None], bytes | None]
"""Takes a key's old value and its edit, and returns its new value. None means absent."""

# Small, because changing one row writes a page of each height. Pages share volumes, and are
# fetched in larger blocks, so that costs no requests.
_LEAF_BYTES = 4 * KiB
_CHILDREN = 64


class Ref(NamedTuple):
    """Refers to a page, and so to the whole subtree below it."""

    first: bytes
    entries: int
    height: int
    """0 for a leaf."""
    volume: bytes
    offset: int
    size: int
    digest: bytes

    @classmethod
    def checked(cls, fields: Any) -> "Ref":
        if type(fields) is list and tuple(map(type, fields)) == _FIELD_TYPES:
            ref = cls(*fields)
            if (
                (len(ref.volume), len(ref.digest)) == (ID_BYTES, DIGEST_BYTES)
                and 0 <= ref.height <= _HIGHEST
                and 0 < ref.size <= limits.PAGE_BYTES
                and 0 < ref.entries <= limits.FILE_BYTES
                and ref.offset >= 0
            ):
                return ref
        raise Damaged(f"the reference to a page is malformed: {brief(fields, 200)}")


@dataclass(slots=True)
class Page:
    keys: list[bytes]
    items: list[Any]
    """The values of a leaf, or the `Ref`s of a branch."""
    starts: Sequence[int]
    """How many entries lie before each item, and then how many there are."""
    weight: int


def encode_page(height: int, items: Sequence[Any]) -> bytes:
    """`items` are the entries of a leaf, or the references of a branch."""
    content = items if height else list(zip(*items, strict=True))
    return bytes(compression.zstd.compress(msgpack.packb(content), 1))


def _decode_page(ref: Ref, data: Bytes) -> Page:
    if digest_of(data) != ref.digest:
        raise Damaged("it does not match its checksum")
    packed = compression.unzstd(data, limits.PAGE_BYTES)
    starts: Sequence[int]
    try:
        content = msgpack.unpackb(packed)
        if ref.height:
            items = list(map(Ref.checked, content))
            keys = [item.first for item in items]
            starts = [0, *itertools.accumulate(item.entries for item in items)]
            is_sound = {item.height for item in items} == {ref.height - 1}
        else:
            keys, items = content
            starts = range(len(keys) + 1)
            is_sound = len(keys) == len(items) and set(map(type, keys + items)) == {bytes}
        is_sound = is_sound and keys == sorted(set(keys))
    except (ValueError, TypeError, msgpack.UnpackException):
        is_sound = False
    if not is_sound or (keys[0], starts[-1]) != (ref.first, ref.entries):
        raise Damaged("it is malformed")
    return Page(keys, items, starts, len(packed) + _ITEM_OVERHEAD * len(keys) * (1 + ref.height))


class BTree:
    def __init__(self, folder: Folder, subdir: str, root: Ref | None) -> None:
        self.folder = folder
        self.subdir = subdir
        self.root = root
        self.length = root.entries if root else 0

    async def pages(
        self, refs: Sequence[Ref], context: ReadContext = FOREGROUND, *, keep: bool = True
    ) -> list[Page]:
        """Without `keep`, leaves are not cached, since a scan would fill the memory with them."""
        cache, here = self.folder.engine.cache, self.folder.locate(self.subdir)
        found: dict[Ref, Page] = {}
        missing = defaultdict(list)
        for ref in refs:
            if page := cache.get(("page", here, ref)):
                found[ref] = page
            else:
                missing[ref.volume].append(ref)

        async def load(identity: bytes) -> None:
            volume = StoredVolume(self.folder, self.subdir, identity, paged=True)
            spans = [range(ref.offset, ref.offset + ref.size) for ref in missing[identity]]
            parts = await volume.read_ranges(spans, context)
            for ref, data in zip(missing[identity], parts, strict=True):
                with naming(f"{volume.name}: the page at byte {ref.offset}"):
                    found[ref] = page = _decode_page(ref, data)
                if keep or ref.height:
                    cache.put(("page", here, ref), page, page.weight)

        await for_each(load, list(missing), 32)
        return [found[ref] for ref in refs]

    async def at(self, positions: Sequence[int], context: ReadContext = FOREGROUND) -> list[Entry]:
        """The entries at `positions`, which must be within the length."""
        found: dict[int, Entry] = {}
        level = {self.root: [(each, each) for each in positions]} if self.root else {}
        while level:
            below = defaultdict(list)
            for ref, page in zip(level, await self.pages(list(level), context), strict=True):
                for position, within in level[ref]:
                    if ref.height:
                        index = bisect.bisect_right(page.starts, within) - 1
                        below[page.items[index]].append((position, within - page.starts[index]))
                    else:
                        found[position] = page.keys[within], page.items[within]
            level = below
        return [found[position] for position in positions]

    async def find(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that are there."""
        found = {}
        level = {self.root: list(keys)} if self.root and keys else {}
        while level:
            below = defaultdict(list)
            for ref, page in zip(level, await self.pages(list(level)), strict=True):
                for key in level[ref]:
                    index = bisect.bisect_right(page.keys, key) - 1
                    if index >= 0 and ref.height:
                        below[page.items[index]].append(key)
                    elif index >= 0 and page.keys[index] == key:
                        found[key] = page.items[index]
            level = below
        return found

    async def rank(self, key: bytes) -> int:
        """How many keys sort before `key`."""
        ref, before = self.root, 0
        while ref:
            (page,) = await self.pages([ref])
            if not ref.height:
                return before + bisect.bisect_left(page.keys, key)
            index = max(0, bisect.bisect_right(page.keys, key) - 1)
            ref, before = page.items[index], before + page.starts[index]
        return 0

    async def walk(
        self, skip: Callable[[Ref], bool] | None = None
    ) -> AsyncGenerator[tuple[Ref, Page]]:
        """Yields every page, the leaves in key order, except subtrees for which `skip` is true."""
        pending = [[self.root]] if self.root else []
        while pending:
            refs = [ref for ref in pending.pop() if not (skip and skip(ref))]
            pages = list(zip(refs, await self.pages(refs, keep=False), strict=True))
            pending += [page.items for ref, page in reversed(pages) if ref.height]
            for pair in pages:
                yield pair


@dataclass
class Rewriter(Generic[T]):
    """Makes a new tree from an old one and sorted edits, in one pass and in bounded memory."""

    tree: BTree
    edits: Iterator[tuple[bytes, T]]
    merge: Merge[T]
    writer: VolumeWriter
    everywhere: bool
    """Whether `merge` is also called for the keys that have no edit."""

    def __post_init__(self) -> None:
        self._next = next(self.edits, None)
        self._pending: dict[int, list[Any]] = defaultdict(list)
        """The items for the next page of each height. Lower ones come later in key order."""
        self._leaf_bytes = 0

    async def run(self) -> Ref | None:
        """Uploads the new pages, and returns the new root."""
        if self.tree.root:
            await self._visit(self.tree.root, None)
        else:
            await self._merge_leaf(None, None)
        root = await self._flush_all()
        await self.writer.finish()
        return root

    async def _visit(self, ref: Ref, stop: bytes | None) -> None:
        """Applies the edits of the keys below `stop` to the subtree at `ref`."""
        if self.everywhere or (self._next and (stop is None or self._next[0] < stop)):
            (page,) = await self.tree.pages([ref], keep=False)
            if ref.height:
                for child, end in zip(page.items, [*page.keys[1:], stop], strict=True):
                    await self._visit(child, end)
            else:
                await self._merge_leaf(page, stop)
            old = page.items if ref.height else list(zip(page.keys, page.items, strict=True))
            if self._pending[ref.height] != old:
                await self._flush(ref.height)
                return
            self._pending[ref.height], self._leaf_bytes = [], 0
        await self._add_page(ref)

    async def _merge_leaf(self, page: Page | None, stop: bytes | None) -> None:
        keys, values = (page.keys, page.items) if page else ([], [])
        at, merge = 0, self.merge
        while True:
            edit = self._next if self._next and (stop is None or self._next[0] < stop) else None
            if at < len(keys) and (edit is None or keys[at] < edit[0]):
                key, value = keys[at], merge(values[at], None) if self.everywhere else values[at]
                at += 1
            elif edit:
                key, old = edit[0], None
                if at < len(keys) and keys[at] == key:
                    old, at = values[at], at + 1
                value, self._next = merge(old, edit[1]), next(self.edits, None)
            else:
                return
            if value is not None:
                self._pending[0].append((key, value))
                self._leaf_bytes += len(key) + len(value)
                if self._leaf_bytes > 2 * _LEAF_BYTES and len(self._pending[0]) > 1:
                    await self._emit(0, self._count_within(_LEAF_BYTES))

    async def _flush_all(self) -> Ref | None:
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
        """Writes the pending items. Too many for a page are halved, so that no page is tiny."""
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
        volume, offset = await self.writer.add(data)
        ref = Ref(items[0][0], count, height, volume, offset, len(data), digest_of(data))
        await self._add_page(ref)

    async def _add_page(self, ref: Ref) -> None:
        siblings = self._pending[ref.height + 1]
        siblings.append(ref)
        if len(siblings) >= 2 * _CHILDREN:
            await self._emit(ref.height + 1, _CHILDREN)
            await trio.lowlevel.checkpoint()
