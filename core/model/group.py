"""A folder of arrays and further groups."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import CannotList
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content, Member


class Group(Content):
    """Every subfolder is a member, so a listing opens none. One without metadata is a group."""

    kind = "group"

    def __init__(
        self,
        folder: Folder,
        format: str,
        attributes: Mapping[str, Any],
        open_member: Callable[[Folder], Awaitable[Content | None]],
    ) -> None:
        self.name = folder.locate()
        self.format = format
        self.folder = folder
        self.attributes = attributes
        self._open_member = open_member

    async def describe(self) -> dict[str, Any]:
        return {"attributes": dict(self.attributes)}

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
        return Group(folder, self.format, {}, self._open_member) if exists else None

    async def members(self) -> AsyncGenerator[Member]:
        async for entry in self.folder.entries():
            if entry.info is None:
                yield Member(entry.name)
