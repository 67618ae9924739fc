"""A zip archive as a group, in which a `/` in a name nests."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.zarr import FORMAT as ZARR
from arrayfs.core.formats.zip.archive import MAGIC, ZipArchive, open_zip
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import EXACT, FetchHint
from arrayfs.core.model.content import Content, Item, Member
from arrayfs.core.model.content_folder import ContentFolder
from arrayfs.core.model.group import Group
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext

_CHECKED_BYTES = 1 * MiB


class _Member(File):
    """Opened at its first read. A small one is read whole, so that its CRC is checked."""

    def __init__(self, archive: ZipArchive, stored: str) -> None:
        self.name = archive.locate(stored)
        self.size = archive.members[stored].file_size
        self._archive = archive
        self._stored = stored
        self.id = archive.id_of(stored)
        self._file: File | None = None

    async def read(self, offset: int, size: int) -> Bytes:
        if self.size <= _CHECKED_BYTES:
            load = partial(self._archive.read, self._stored, limit=_CHECKED_BYTES)
            data: Bytes = await self._archive.engine.cached(("member", *self.id), load, len)
            return memoryview(data)[offset : offset + size]
        return await (await self._opened()).read(offset, size)

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        if self.size <= _CHECKED_BYTES:
            return await super().read_ranges(ranges, context, hint)
        return await (await self._opened()).read_ranges(ranges, context, hint)

    async def _opened(self) -> File:
        self._file = self._file or await self._archive.open(self._stored)
        return self._file


class ZipGroup(Group):
    def __init__(
        self, format: str, archive: ZipArchive, paths: Mapping[str, str], prefix: str = ""
    ) -> None:
        """`paths` gives the archive's name for each path under this group."""
        super().__init__(archive.engine, archive.file.name, format, {})
        self.archive = archive.id_of(prefix)
        self._zip, self._prefix = archive, prefix
        self._leaves: dict[str, str] = {}
        self._groups: dict[str, dict[str, str]] = {}
        self._opened: dict[str, ZipGroup] = {}
        for path, stored in paths.items():
            first, slash, rest = path.partition("/")
            if slash and first not in paths:
                self._groups.setdefault(first, {})[rest] = stored
            else:
                self._leaves[path] = stored  # Nothing can nest under a leaf.

    def is_decoded(self, stored: str) -> bool:
        """Whether the member is shown as what `decode` makes of it, rather than as a file."""
        return False

    async def decode(self, file: File) -> Content:
        raise NotImplementedError

    async def member(self, name: str) -> "Item | None":
        if paths := self._groups.get(name):
            if name not in self._opened:  # Each chunk of an array is looked up through its group.
                prefix = f"{self._prefix}{name}/"
                self._opened[name] = type(self)(self.format, self._zip, paths, prefix)
            return self._opened[name]
        if (stored := self._leaves.get(name)) is None:
            # A decoded member is also a file under its stored name, which is not listed.
            stored = self._prefix + name
            return _Member(self._zip, stored) if stored in self._zip.members else None
        file = _Member(self._zip, stored)
        return await self.decode(file) if self.is_decoded(stored) else file

    async def members(self) -> AsyncGenerator[Member]:
        for name in self._groups:
            yield Member(name)
        for name, stored in self._leaves.items():
            yield Member(name, None if self.is_decoded(stored) else _Member(self._zip, stored))


async def guess_file(folder: Folder, name: str, file: File) -> Content | None:
    """Only a guess, because many other formats are zip archives too."""
    if not (await read_head(file)).startswith(MAGIC):
        return None
    try:
        archive = await open_zip(folder.engine, file)
    except Damaged:
        if name.lower().endswith(".zip"):
            raise
        return None
    group = ZipGroup("zip", archive, {name: name for name in archive.members})
    if ZARR.open_folder and any(marker in archive.members for marker in ZARR.markers):
        return await ZARR.open_folder(ContentFolder(folder.engine.nested(), group))
    return group
