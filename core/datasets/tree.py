"""An immutable B-tree of bytes, which is both the table of rows and the index of content.

A page names its children by place and by digest, so versions share the pages that they have in
common, and a version's hash covers every one of them.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import msgpack

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs import compression
from arrayfs.core.datasets.cells import DIGEST_BYTES, ID_BYTES
from arrayfs.core.datasets.volumes import StoredVolume, digest_of
from arrayfs.core.io.folder import Folder
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND

Entry: TypeAlias = tuple[bytes, bytes]

_HIGHEST = 16
_ITEM_OVERHEAD = 120
_FIELD_TYPES = (bytes, int, int, bytes, int, int, bytes)


class Ref(NamedTuple):
    """A page, and all below it."""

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
    """`items` are entries, or references."""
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


class Tree:
    def __init__(self, folder: Folder, shelf: str, root: Ref | None) -> None:
        self.folder = folder
        self.shelf = shelf
        self.root = root
        self.length = root.entries if root else 0

    async def pages(self, refs: Sequence[Ref], *, keep: bool = True) -> list[Page]:
        """Without `keep`, leaves are not cached, since a scan would fill the memory with them."""
        cache, here = self.folder.engine.cache, self.folder.locate(self.shelf)
        found: dict[Ref, Page] = {}
        missing = defaultdict(list)
        for ref in refs:
            if page := cache.get(("page", here, ref)):
                found[ref] = page
            else:
                missing[ref.volume].append(ref)

        async def load(identity: bytes) -> None:
            volume = StoredVolume(self.folder, self.shelf, identity, paged=True)
            spans = [range(ref.offset, ref.offset + ref.size) for ref in missing[identity]]
            for ref, data in zip(
                missing[identity], await volume.read_ranges(spans, FOREGROUND), strict=True
            ):
                with naming(f"{volume.name}: the page at byte {ref.offset}"):
                    found[ref] = page = _decode_page(ref, data)
                if keep or ref.height:
                    cache.put(("page", here, ref), page, page.weight)

        await for_each(load, list(missing), 32)
        return [found[ref] for ref in refs]

    async def at(self, positions: Sequence[int]) -> list[Entry]:
        """The entries at `positions`, which must be within the length."""
        found: dict[int, Entry] = {}
        level = {self.root: [(each, each) for each in positions]} if self.root else {}
        while level:
            below = defaultdict(list)
            for ref, page in zip(level, await self.pages(list(level)), strict=True):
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
        """Every page, with the leaves in order. Where `skip(ref)`, none from `ref` down."""
        pending = [[self.root]] if self.root else []
        while pending:
            refs = [ref for ref in pending.pop() if not (skip and skip(ref))]
            pages = list(zip(refs, await self.pages(refs, keep=False), strict=True))
            pending += [page.items for ref, page in reversed(pages) if ref.height]
            for pair in pages:
                yield pair
