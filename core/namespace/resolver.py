"""The one walk along a path: for commands, the viewer, saved views and Python.

A mount takes the same steps, one `Directory.lookup` for each name that the kernel asks for.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from arrayfs.core.base.errors import NotFound, UnknownFormat
from arrayfs.core.model.content import Content, Item
from arrayfs.core.model.group import Group
from arrayfs.core.namespace.nodes import Directory, FileNode, Node, Resolution

Lookup: TypeAlias = Callable[[Directory, int], Awaitable[Node]]
"""Looks up the name at that position of the path."""


async def walk(
    start: Node,
    names: Sequence[str],
    resolution: Resolution | None = None,
    lookup: Lookup | None = None,
) -> Node:
    node = start
    for position, name in enumerate(names):
        if not isinstance(node, Directory):
            raise NotFound(f"{'/'.join(names[:position])} is a file, not a folder")
        node = await (lookup(node, position) if lookup else node.lookup(name, resolution))
    return node


async def resolve(start: Node, names: Sequence[str], resolution: Resolution | None = None) -> Node:
    """Like `walk`, but it enters a stored file or folder at the end even without its `@`."""
    *above, last = [*names, "@"] if not names or names[-1] == ".." else names
    if last == "..@":
        above, last = [*above, ".."], "@"
    if not isinstance(parent := await walk(start, above, resolution), Directory):
        raise NotFound(f"{'/'.join(above)} is a file, not a folder")
    if parent.content or last.endswith("@"):
        node = await parent.lookup(last, resolution)
        if isinstance(node, Directory) and not node.content:  # A real name may end in @.
            with suppress(UnknownFormat):
                return await node.enter("", resolution)
        elif isinstance(node, Directory) or (parent.content and not is_archive(parent.content)):
            return node
    return await parent.enter(last, resolution)


def is_archive(content: Content) -> bool:
    return isinstance(content, Group) and content.archive is not None


def item_of(node: Node) -> Item:
    """What a node that `resolve` gave shows."""
    if isinstance(node, FileNode):
        return node.file()
    assert isinstance(node, Directory) and node.content
    return node.content
