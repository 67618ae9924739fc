"""Like the kernel, the viewer remembers its lookups until they expire."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import trio

from arrayfs.core.base.errors import BadRequest, NotFound
from arrayfs.core.model.content import Content
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.namespace.plain import Namespace
from arrayfs.core.namespace.resolver import walk
from arrayfs.core.runtime.flights import Flights
from arrayfs.daemon.viewer.memory import ReplyMemory

Path: TypeAlias = tuple[str, ...]
C = TypeVar("C", bound=Content)

_REMEMBERED = 256


def quote_path(path: Sequence[str]) -> str:
    return quote("/".join(path), safe="/@=,:", errors="surrogateescape")


class NodeCache:
    def __init__(self, tree: Namespace, source: str) -> None:
        self.engine = tree.bucket.engine
        self.memory = ReplyMemory(self.engine)
        self.source = source
        self._root = tree.root()
        self._known: OrderedDict[Path, Node] = OrderedDict()
        self._flights = Flights()

    async def node(self, path: Sequence[str]) -> Node:
        return await walk(
            self._root, path, lookup=lambda parent, at: self._child(parent, tuple(path[: at + 1]))
        )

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

    async def _child(self, parent: Directory, path: Path) -> Node:
        node = self._known.get(path)
        if node is None or node.expires <= trio.current_time():
            node = await self._flights.share(path, lambda: parent.lookup(path[-1]))
        self._known[path] = node
        self._known.move_to_end(path)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return node
