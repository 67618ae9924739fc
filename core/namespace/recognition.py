"""What a name that ends in `@` leads into."""

import itertools
import posixpath
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from arrayfs.core.base import limits, names
from arrayfs.core.base.errors import Denied, NotFound, UnknownFormat
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content, first_recognised
from arrayfs.core.namespace import plugins, registry, saved_views
from arrayfs.core.namespace.nodes import Directory, Resolution

F = TypeVar("F", bound=Folder)


@dataclass(frozen=True, slots=True)
class Candidate(Generic[F]):
    """Something stored, which may have an inside. With no name, it is `parent` itself."""

    parent: F
    name: str
    file: File | None = None
    """None for a folder."""
    is_presumed: bool = False
    """Where nothing can be listed, any name may be a folder."""

    async def open(self, directory: Directory, resolution: Resolution | None) -> Content | None:
        """None if it is of no known format. `directory` is the node of `parent`."""
        if self.file is None:
            return await open_folder(self.parent.child(self.name))
        if self.name.lower().endswith(saved_views.SUFFIX):
            return await saved_views.open_saved_view(
                directory, self.parent, self.name, self.file, resolution
            )
        for step in "claim_file", "open_file", "guess_file":
            for opener in _openers(step):
                if content := await opener(self.parent, self.name, self.file):
                    return content
        return None


async def open_folder(folder: Folder) -> Content | None:
    """What `folder` holds; None if it is of no known format."""
    openers = itertools.chain(_openers("open_folder"), _openers("guess_folder"))
    return await first_recognised(openers, lambda opener: opener(folder))


def _openers(step: str) -> Iterator[Callable[..., Awaitable[Content | None]]]:
    return filter(None, (getattr(format, step) for format in registry.formats()))


def prefetch_markers(parent: Folder, name: str) -> None:
    """Start now the requests that entering `name` is likely to make one after another."""
    if not (parent.is_remote and name.endswith("@") and names.is_usable(name[:-1])):
        return
    for format in registry.built_in_formats():
        if posixpath.splitext(name[:-1])[1] == format.folder_suffix:
            folder, marker = parent.child(name[:-1]), format.markers[0]
            parent.engine.start_background(partial(folder.has, marker))
            parent.engine.start_background(
                partial(folder.read, marker, limit=limits.METADATA_BYTES)
            )


async def open_inside(
    directory: Directory,
    folder: Folder,
    name: str,
    find: Callable[[str], Awaitable[Candidate[F] | None]],
    resolution: Resolution | None,
) -> tuple[Candidate[F], Content]:
    """`name` ends in `@` and is no real name. `find` looks a real name up in `folder`.

    Each @ after the first steps over a real name that ends in one.
    """
    stem, found = name, list[Candidate[F]]()
    while stem.endswith("@") and (candidate := await find(stem := stem[:-1])):
        found.insert(0, candidate)
    for candidate in found:
        if content := await candidate.open(directory, resolution):
            return candidate, content
    if not any(each.name == stem and not each.is_presumed for each in found):
        for suffix in filter(None, (each.implied_suffix for each in registry.formats())):
            candidate = None
            with suppress(Denied):
                candidate = await find(stem + suffix)
            if (
                candidate
                and candidate.file
                and (content := await candidate.open(directory, resolution))
            ):
                return candidate, content
    if not found:
        raise NotFound(f"{folder.locate(stem)}: no such file or folder")
    cause = (
        "no such file, or a folder " * found[0].is_presumed + "not of any format that arrayfs knows"
    )
    broken = [f"; {key[1]}: {why}" for key, why in plugins.broken.items() if key[0] == "format"]
    raise UnknownFormat(f"{folder.locate(found[0].name)}: {cause}{''.join(broken)}")
