"""What a name that ends in `@` leads into: one rule for mounts, saved views and Python."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from arrayfs.core.base import names
from arrayfs.core.base.errors import CannotList, Denied, NotFound
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content
from arrayfs.core.namespace import registry

F = TypeVar("F", bound=Folder)


class UnknownFormat(NotFound):
    """It is there, but has no inside."""


@dataclass(frozen=True, slots=True)
class Outer(Generic[F]):
    """Something stored, which may have an inside. With no name, it is `parent` itself."""

    parent: F
    name: str
    file: File | None = None
    """None for a folder."""
    is_presumed: bool = False
    """Where nothing can be listed, any name may be a folder."""

    async def open(self) -> Content | None:
        if self.file is None:
            return await registry.open_folder(self.parent.child(self.name))
        return await registry.open_file(self.parent, self.name, self.file)


def anticipate(folder: Folder, name: str) -> None:
    if name.endswith("@") and names.is_usable(name[:-1]):
        registry.anticipate(folder, name[:-1])


async def open_inside(
    folder: Folder, name: str, find: Callable[[str], Awaitable[Outer[F] | None]]
) -> tuple[Outer[F], Content]:
    """`name` ends in `@` and is no real name. `find` looks a real name up in `folder`.

    Each @ after the first steps over a real name that ends in one.
    """
    stem, outers = name, list[Outer[F]]()
    while stem.endswith("@") and (outer := await find(stem := stem[:-1])):
        outers.insert(0, outer)
    for outer in outers:
        if content := await outer.open():
            return outer, content
    if not any(outer.name == stem and not outer.is_presumed for outer in outers):
        for suffix in filter(None, (each.implied_suffix for each in registry.FILE_FORMATS)):
            outer = None
            with suppress(Denied):
                outer = await find(stem + suffix)
            if outer and outer.file and (content := await outer.open()):
                return outer, content
    if outers:
        place = folder.locate(outers[0].name)
        raise UnknownFormat(f"{place}: not of any format that arrayfs knows")
    raise NotFound(f"{folder.locate(stem)}: no such file or folder")


async def enter(folder: Folder, path: Sequence[str]) -> tuple[Content, Sequence[str]]:
    """The inside that `path` enters, at its end if not before, and the names that are left."""
    name, *rest = path or ["@"]
    while not name.endswith("@") or await _find(folder, name):
        if not rest:
            name += "@"
            break
        folder, name = folder.child(name), rest.pop(0)
    return await _inside(folder, name), rest


async def open_named(folder: Folder, name: str) -> Content:
    """The inside of one name, whose `@` may be left out. A real name wins if it has an inside."""
    if not name.endswith("@"):
        name += "@"
    elif (real := await _find(folder, name)) and (content := await real.open()):
        return content
    return await _inside(folder, name)


async def _inside(folder: Folder, name: str) -> Content:
    anticipate(folder, name)
    return (await open_inside(folder, name, partial(_find, folder)))[1]


async def _find(folder: Folder, name: str) -> Outer[Folder] | None:
    child = folder.child(name)
    if name in ("", ".."):
        return Outer(folder, name)
    try:
        if (file := await folder.file(name)) or await child.exists():
            return Outer(folder, name, file)
    except Denied as error:  # A missing name looks so to those who may not list.
        if name.endswith("@"):
            return None
        if isinstance(error, CannotList):
            return Outer(folder, name, is_presumed=True)
        raise
    return None
