"""The symbolic links of a local source, as a writable mount shows them.

If a link looked like its target, `rm -r` would descend into it and `mv` would not see that both
are one file. So links are shown as links. One to a folder outside the source points into the
unlisted folder `FOLLOWED` beside it, where it is followed, so that `@` still works below it.
"""

import os
from collections.abc import AsyncGenerator
from contextlib import suppress

from arrayfs.core.base.names import lies_in
from arrayfs.core.namespace.nodes import Directory, Node, Resolution
from arrayfs.fusefs.inodes import FOLLOWED, Entry, LinkNode


class FollowedLinks(Directory):
    __slots__ = ("_beside", "mtime_ns")
    expires = 0.0

    def __init__(self, beside: Directory) -> None:
        self._beside = beside
        self.mtime_ns: int = beside.mtime_ns

    async def lookup(self, name: str, resolution: Resolution | None = None) -> Node:
        return await self._beside.lookup(name)

    async def entries(self) -> AsyncGenerator[Entry]:
        nothing: tuple[Entry, ...] = ()
        for entry in nothing:
            yield entry


def read_link(root: str, key: str, expires: float) -> LinkNode | None:
    """None unless `key` is to be shown as a link. One to a file outside is shown as that file."""
    folder, name = os.path.split(path := f"{root}/{key}")
    try:
        target, mtime_ns = os.readlink(path), os.lstat(path).st_mtime_ns
    except OSError:
        return None
    real, folder = os.path.realpath(path), os.path.realpath(folder)
    if lies_in(real, root) and lies_in(folder, root):
        climbs_out = os.path.normpath(os.path.join(os.path.dirname(key), target)).startswith("../")
        if os.path.isabs(target) or climbs_out:
            target = os.path.relpath(real, folder)
    elif os.path.isdir(real):
        target = f"{FOLLOWED}/{name}"
    elif os.path.exists(real):
        return None
    return LinkNode(target, mtime_ns, expires)


def links_in(root: str, key: str, expires: float) -> dict[str, Node | None]:
    names = []
    with suppress(OSError), os.scandir(f"{root}/{key}") as entries:  # The listing will tell why.
        names = [entry.name for entry in entries if entry.is_symlink()]
    links = {name: read_link(root, os.path.join(key, name), expires) for name in names}
    return {name: link for name, link in links.items() if link}
