"""From a path to its node. Like the kernel, it remembers lookups until they expire."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import trio

from arrayfs.core.base.errors import BadRequest, NotFound
from arrayfs.core.model.content import Content
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.namespace.plain import Tree
from arrayfs.core.runtime.flights import Flights

Path: TypeAlias = tuple[str, ...]
C = TypeVar("C", bound=Content)

_REMEMBERED = 256


def quote_path(path: Sequence[str]) -> str:
    return quote("/".join(path), safe="/@=,:", errors="surrogateescape")


class PathResolver:
    def __init__(self, tree: Tree, source: str) -> None:
        self.engine = tree.bucket.engine
        self.source = source
        self._root = tree.root()
        self._known: OrderedDict[Path, Node] = OrderedDict()
        self._flights = Flights()

    async def node(self, path: Sequence[str]) -> Node:
        node: Node = self._root
        for depth in range(1, len(path) + 1):
            node = await self._child(node, tuple(path[:depth]))
        return node

    async def file(self, path: Path) -> FileNode:
        if not isinstance(node := await self.node(path), FileNode):
            raise NotFound(f"{self.name(path)} is a folder, not a file")
        return node

    async def content(self, path: Path, kind: type[C]) -> C:
        node = await self.node(path)
        if not (isinstance(node, InsideDirectory) and isinstance(node.content, kind)):
            raise BadRequest(f"{self.name(path)} is no {kind.kind}")
        return node.content

    def forget(self) -> None:
        """Something has changed, so every name must be looked up again."""
        self._known.clear()

    def name(self, path: Path) -> str:
        return "/".join([self.source.rstrip("/"), *path])

    async def _child(self, parent: Node, path: Path) -> Node:
        if not isinstance(parent, Directory):
            raise NotFound(f"{self.name(path[:-1])} is a file, not a folder")
        node = self._known.get(path)
        if node is None or node.expires <= trio.current_time():
            node = await self._flights.share(path, lambda: parent.lookup(path[-1]))
        self._known[path] = node
        self._known.move_to_end(path)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return node
