"""The two kinds of node in the tree. They know paths, but nothing of inodes or the kernel."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Hashable, Sequence

from arrayfs.core.base.errors import NotFound
from arrayfs.core.io.file import File


class Node(ABC):
    __slots__ = ()

    @property
    @abstractmethod
    def expires(self) -> float:
        """When, on trio's clock, its name must be looked up again."""

    @property
    @abstractmethod
    def mtime_ns(self) -> int: ...


class FileNode(Node):
    """One version of a file. It holds no data."""

    __slots__ = ()
    derived = False
    """Made from other objects, so its `version` may change although its content has not."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def version(self) -> Hashable:
        """Equal for two nodes at one path only if they have the same bytes."""

    @abstractmethod
    def file(self) -> File: ...

    @abstractmethod
    def expire(self) -> None:
        """What lies behind it has changed, so the next lookup must ask the store."""


class Directory(Node):
    __slots__ = ()
    holds_state = False
    """Whether it must be looked up again, once expired, before it is used."""

    @abstractmethod
    async def lookup(self, name: str) -> Node:
        """Raises NotFound, or whatever else stands in the way."""

    @abstractmethod
    def entries(self) -> AsyncGenerator[tuple[str, Node | None]]:
        """None stands for a directory that has not been opened."""


async def walk(start: Node, names: Sequence[str]) -> Node:
    node = start
    for position, name in enumerate(names):
        if not isinstance(node, Directory):
            raise NotFound(f"{'/'.join(names[:position])} is a file, not a folder")
        node = await node.lookup(name)
    return node
