"""The members of a content as a `Folder`, through which formats read what a nested `@` enters."""

import posixpath
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from arrayfs.core.base.errors import Damaged, NotFound, brief
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import ObjectId, unique_id
from arrayfs.core.model.content import Content, Item
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import ObjectInfo


class ContentFolder(Folder):
    def __init__(
        self, engine: Engine, content: Content, path: Sequence[str] = (), id: ObjectId | None = None
    ) -> None:
        self.engine = engine
        self._content, self._path = content, path
        self._root = id or getattr(content, "archive", None) or unique_id(content.name)
        self.id = self._root.derived("".join(f"{name}/" for name in path))

    def locate(self, name: str = "") -> str:
        return "/".join(filter(None, [f"{self._content.name}@", *self._path, name]))

    def child(self, name: str) -> "ContentFolder":
        return ContentFolder(self.engine, self._content, self._parts(name), self._root)

    async def entries(self) -> AsyncGenerator[Entry]:
        if isinstance(here := await self.item(""), Content):
            async with aclosing(here.members()) as members:
                async for member in members:
                    yield Entry(
                        member.name, ObjectInfo(member.file.size, "", 0) if member.file else None, 0
                    )

    async def has(self, name: str) -> bool:
        return await self.file(name) is not None

    async def file(self, name: str) -> File | None:
        return item if isinstance(item := await self.item(name), File) else None

    async def item(self, name: str) -> "Item | None":
        item: Item | None = self._content
        for part in self._parts(name):
            try:
                item = await item.member(part) if isinstance(item, Content) else None
            except NotFound:
                return None
        return item

    def _parts(self, name: str) -> list[str]:
        parts = posixpath.normpath("/".join([".", *self._path, name])).split("/")
        if name.startswith("/") or parts[0] == "..":
            raise Damaged(f"{self.locate()}: the path {brief(name)} leads out of the source")
        return [] if parts == ["."] else parts
