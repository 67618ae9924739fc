"""The paths in a saved view: those of a mount, relative to the view's folder, with wildcards.

Every stored name goes through a `Folder`, which is what keeps a path within the source.
"""

import fnmatch
import re
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, NotFound, TooLarge, brief
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content

_LONGEST_PATH = 4096


@dataclass
class Allowance:
    """The work that opening one saved view has caused, with that of those that it names."""

    paths: int = 0
    listed: int = 0

    def spend(self, paths: int = 0, listed: int = 0) -> None:
        self.paths += paths
        self.listed += listed
        if self.paths > limits.SAVED_VIEW_PATHS:
            raise TooLarge(
                f"more paths than the limit of {limits.SAVED_VIEW_PATHS:,}, counting those of "
                "other saved views each time that they are named"
            )
        if self.listed > limits.WILDCARD_NAMES:
            raise TooLarge(f"wildcards met more names than the limit of {limits.WILDCARD_NAMES:,}")


def _components(path: str) -> list[str]:
    if len(path) > _LONGEST_PATH:
        raise TooLarge(f"the path {brief(path)} is over the limit of {_LONGEST_PATH} characters")
    if path.startswith("/") or "://" in path:
        raise Damaged(f"the path {brief(path)} leads out of the source; it must be relative")
    if re.search("[\ud800-\udfff]", path):
        raise Damaged(f"the path {brief(path)} is no valid text")
    return [name for name in path.split("/") if name not in ("", ".")]


async def resolve(folder: Folder, path: str) -> Content:
    """The `@` may be left out of a path that would end with it."""
    from arrayfs.core.namespace import (
        entering,  # They need the registry, which holds saved views.
        paths,  # They need the registry, which holds saved views.
    )

    found = await paths.follow(*await entering.enter(folder, _components(path)))
    if not (isinstance(found, Content) and found.kind):
        raise Damaged(f"the path {brief(path)} must end at a folder that has an info.json")
    return found


async def expand(folder: Folder, path: str, own: str, allowance: Allowance) -> list[str]:
    """The paths that `path` stands for. `own`, the saved view itself, is never a match.

    As in a shell, but `*` is the only wildcard, it works only up to the `@`, and 9 comes before 10.
    """

    async def matches(pattern: str, last: bool, prefix: str) -> list[str]:
        fits = re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", pattern))).match
        here, names = folder.child(prefix), set()
        async with aclosing(here.entries()) as entries:
            async for entry in entries:
                allowance.spend(listed=1)
                hidden = entry.name.startswith(".") and not pattern.startswith(".")
                usable = entry.info is None or (last and here.locate(entry.name) != itself)
                if usable and not hidden and fits(entry.name):
                    allowance.spend(paths=1)
                    names.add(entry.name)
        return [prefix + name for name in sorted(names, key=_natural)]

    found, rest, itself = [""], _components(path), folder.locate(own)
    allowance.spend(paths="*" not in path.partition("@")[0])
    while rest:
        name = rest.pop(0)
        stem = name.rstrip("@")
        if "*" in stem:
            lists = await gather(partial(matches, stem, stem != name or not rest), found)
            found = [f"{match}{name[len(stem) :]}/" for each in lists for match in each]
        else:
            found = [f"{prefix}{name}/" for prefix in found]
        if stem != name:
            break
    if not found:
        raise NotFound(f"nothing matches {brief(path)}")
    return [(prefix + "/".join(rest)).rstrip("/") for prefix in found]


def _natural(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], name
