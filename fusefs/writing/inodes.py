"""The inode table of a writable mount, with the names that no store has."""

import math
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

import trio

from arrayfs.core.base.errors import NotFound
from arrayfs.core.namespace.nodes import Directory, Node
from arrayfs.core.namespace.plain import ObjectNode, PlainDirectory, Tree
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.fusefs.inodes import ROOT, Inode, Inodes
from arrayfs.fusefs.writing.new_arrays import NewArray
from arrayfs.fusefs.writing.object_buffer import ObjectBuffer
from arrayfs.fusefs.writing.write_buffer import BufferNode, WriteBuffer

_EMPTIED_SECONDS = 60
_REMEMBERED_FOLDERS = 10_000


def buffer_of(inode: Inode) -> WriteBuffer | None:
    """If it has writers."""
    node = inode.node
    return node.buffer if isinstance(node, BufferNode) and node.buffer.writers else None


def path_in(parent: Inode, name: str) -> str:
    return f"{parent.path}/{name}".lstrip("/")


class WritableInodes(Inodes):
    def __init__(self, tree: Tree, root: Directory, evict: Callable[[Inode], None]) -> None:
        super().__init__(root, evict)
        self.tree = tree
        self.buffers: dict[Inode, WriteBuffer] = {}
        """Of all files that have writers, named or not."""
        self.new_arrays: dict[str, NewArray] = {}
        self._emptied: OrderedDict[str, float] = OrderedDict()

    async def find(self, parent: Inode, name: str) -> Node:
        try:
            return await super().find(parent, name)
        except NotFound:
            path = path_in(parent, name)
            if path in self.new_arrays:
                return self.new_arrays[path]
            if self._emptied.get(path, -math.inf) > trio.current_time() or self.open_below(path):
                return PlainDirectory(self.tree, path + "/", -math.inf)
            raise

    async def listed(self, inode: Inode) -> Directory:
        """The directory, with its files that are not stored yet."""
        directory = await self.directory(inode)
        unstored: dict[str, Node | None] = {
            child.name: child.node
            for child, buffer in self.buffers.items()
            if child.parent is inode and self.known(inode, child.name) is child
            if isinstance(buffer, ObjectBuffer) and not buffer.base
        }
        return _MergedDirectory(directory, unstored) if unstored else directory

    def known(self, parent: Inode, name: str) -> Inode | None:
        return self._by_name.get((parent.number, name))

    def known_at(self, path: str) -> Inode | None:
        inode: Inode | None = self[ROOT]
        for name in filter(None, path.split("/")):
            inode = inode and self.known(inode, name)
        return inode

    def open_at(self, path: str) -> list[tuple[Inode, ObjectBuffer]]:
        return [(inode, buffer) for inode, buffer in self._objects() if buffer.key == path]

    def open_below(self, path: str) -> list[tuple[Inode, ObjectBuffer]]:
        return [pair for pair in self._objects() if pair[1].key.startswith(path + "/")]

    def _objects(self) -> Iterator[tuple[Inode, ObjectBuffer]]:
        for inode, buffer in self.buffers.items():
            if isinstance(buffer, ObjectBuffer) and not buffer.unlinked:
                yield inode, buffer

    def add(self, parent: Inode, name: str, node: Node) -> Inode:
        """A new inode, which counts as a reference."""
        self.reference(inode := Inode(next(self._numbers), parent, name, node))
        return inode

    def forget_name(self, inode: Inode) -> None:
        """Its name will be looked up anew, if the kernel asks."""
        if inode.parent and self.known(inode.parent, inode.name) is inode:
            del self._by_name[inode.parent.number, inode.name]

    def rename(self, inode: Inode, parent: Inode, name: str) -> None:
        self.forget_name(inode)
        inode.parent, inode.name = parent, name
        if inode.lookups > 0:
            self._by_name[parent.number, name] = inode

    def below(self, folder: Inode) -> list[Inode]:
        prefix = folder.path + "/"
        return [inode for inode in self._by_number.values() if inode.path.startswith(prefix)]

    def stored_node(self, key: str, info: ObjectInfo) -> ObjectNode:
        bucket = self.tree.bucket
        return ObjectNode(bucket, key, info, trio.current_time() + bucket.ttl)

    def note_removal(self, path: str) -> None:
        """A folder with no marker goes with its last object, while `rm -r` still expects it."""
        self._emptied.pop(path, None)
        while self.tree.bucket.store.backend.remote and (path := path.rpartition("/")[0]):
            self._emptied[path] = trio.current_time() + _EMPTIED_SECONDS
            self._emptied.move_to_end(path)
            if len(self._emptied) > _REMEMBERED_FOLDERS:
                self._emptied.popitem(last=False)


class _MergedDirectory(Directory):
    def __init__(self, base: Directory, more: dict[str, Node | None]) -> None:
        self._base = base
        self._more = more

    @property
    def expires(self) -> float:
        return self._base.expires

    @property
    def mtime_ns(self) -> int:
        return self._base.mtime_ns

    async def lookup(self, name: str) -> Node:
        return await self._base.lookup(name)

    async def entries(self) -> AsyncGenerator[tuple[str, Node | None]]:
        for entry in self._more.items():
            yield entry
        async with aclosing(self._base.entries()) as entries:
            async for entry in entries:
                if entry[0] not in self._more:
                    yield entry
