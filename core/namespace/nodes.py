"""The two kinds of node in the tree. They know paths, but nothing of inodes or the kernel."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Hashable
from dataclasses import dataclass, field

from arrayfs.core.base import limits
from arrayfs.core.base.errors import TooLarge
from arrayfs.core.io.file import File
from arrayfs.core.model.content import Content
from arrayfs.core.stores.permissions import Permissions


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


@dataclass(frozen=True)
class Resolution:
    """The state of resolving a whole path from Python or a saved view. A mount passes none."""

    since: float
    """What was cached before then must be confirmed, whatever the TTL."""
    saved_views: tuple[str, ...] = ()
    """The saved views that are being opened, the outermost first."""
    allowance: Allowance = field(default_factory=Allowance)


class Node(ABC):
    __slots__ = ()

    @property
    def permissions(self) -> Permissions | None:
        """None if it has no mode of its own."""
        return None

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
    content: Content | None = None
    """What it shows, if it lies behind an `@`."""

    @abstractmethod
    async def lookup(self, name: str, resolution: Resolution | None = None) -> Node:
        """Raises NotFound, or whatever else stands in the way."""

    async def enter(self, name: str, resolution: Resolution | None = None) -> Node:
        """The inside of `name`, even where `name@` is a real name too."""
        return await self.lookup(name + "@", resolution)

    @abstractmethod
    def entries(self) -> AsyncGenerator[tuple[str, Node | None]]:
        """None stands for a directory that has not been opened."""
