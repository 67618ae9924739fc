"""Named arrays and further groups."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import CannotList
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import ObjectId
from arrayfs.core.model.content import Content, Member
from arrayfs.core.runtime.engine import Engine


@dataclass(eq=False, repr=False)
class Group(Content):
    kind = "group"

    engine: Engine
    name: str
    format: str
    attributes: Mapping[str, Any]
    archive: ObjectId | None = None
    """The file that holds it, if its members may be files with an inside of their own."""

    async def describe(self) -> dict[str, Any]:
        return {"attributes": dict(self.attributes)}


class FolderGroup(Group):
    """Every subfolder is a member, so a listing opens none. One without metadata is a group."""

    def __init__(
        self,
        folder: Folder,
        format: str,
        attributes: Mapping[str, Any],
        open_member: Callable[[Folder], Awaitable[Content | None]],
    ) -> None:
        super().__init__(folder.engine, folder.locate(), format, attributes)
        self.folder = folder
        self._open_member = open_member

    async def member(self, name: str) -> Content | None:
        if not names.is_usable(name):
            return None
        folder = self.folder.child(name)
        if content := await self._open_member(folder):
            return content
        try:
            exists = await folder.exists()
        except CannotList:
            return None
        return FolderGroup(folder, self.format, {}, self._open_member) if exists else None

    async def members(self) -> AsyncGenerator[Member]:
        async for entry in self.folder.entries():
            if entry.info is None:
                yield Member(entry.name)
