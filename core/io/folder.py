"""What a format sees of its storage."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from arrayfs.core.base.errors import ReadOnly
from arrayfs.core.base.limits import KiB
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import File
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import WHOLE, Condition, Expected, ObjectInfo, Span
from arrayfs.core.stores.store import Fetched
from arrayfs.core.stores.uploads import Data


class Folder(ABC):
    """Named objects, cached, and none staler than the moment at which the folder was opened.

    A name may hold slashes. One that leads out of the source raises Damaged.
    """

    engine: Engine
    is_remote = True
    """Whether a request is slow enough that fetching more than is wanted can pay."""
    is_writable = False
    realm = ""
    """With `locate`, it tells an object from all others. It may hold a secret."""

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """The full name of `name`, or of this folder, for a message."""

    @abstractmethod
    def child(self, name: str) -> "Folder":
        """The folder `name`, whether or not anything is in it."""

    @abstractmethod
    def entries(self) -> AsyncGenerator[Entry]:
        """What lies directly in this folder. May raise CannotList."""

    @abstractmethod
    async def has(self, name: str) -> bool:
        """Whether the object `name` exists. Cheap when asked of several names in one folder."""

    @abstractmethod
    async def file(self, name: str) -> File | None:
        """The object at its present version, with reading ahead; None if there is none."""

    @abstractmethod
    async def read(self, name: str, span: Span = WHOLE, *, limit: int) -> Fetched | None:
        """What exists of `span`; None if there is no such object. TooLarge past `limit` bytes."""

    @abstractmethod
    async def read_parts(
        self, name: str, parts: Sequence[range], pinned: ObjectInfo, gap: int = KiB
    ) -> list[Bytes]:
        """Ranges within the `pinned` version, or Changed. Those up to `gap` apart are merged."""

    async def write(self, name: str, data: Data, *, replaces: Expected) -> ObjectInfo:
        """As `Store.write`. Whatever comes of it, what was cached of `name` is forgotten."""
        raise ReadOnly(f"{self.locate(name)}: cannot be written")

    async def delete(self, name: str, *, expected: Expected = Condition.ANY) -> None:
        """As `Store.delete`, and forgetting as `write` does."""
        raise ReadOnly(f"{self.locate(name)}: cannot be deleted")

    def fresh(self) -> "Folder":
        """The same folder, trusting nothing that was cached before now."""
        return self

    async def exists(self) -> bool:
        """Whether this folder is there at all. May raise CannotList."""
        async with aclosing(self.entries()) as entries:
            return await anext(entries, None) is not None

    def trusted_since(self, name: str) -> float:
        """On trio's clock: what was learnt of `name` before then may be out of date."""
        return -math.inf

    def is_cached(
        self, name: str, part: range | None = None, pinned: ObjectInfo | None = None
    ) -> bool:
        """Whether `read`, or with `pinned` `read_parts`, would make no request."""
        return False

    def discard(  # noqa: B027 - optional
        self, name: str, part: range | None = None, pinned: ObjectInfo | None = None
    ) -> None:
        """Free the memory of what `is_cached` speaks of."""

    def forget(self, name: str) -> None:  # noqa: B027 - optional
        """Distrust what is cached of `name`, which has changed or is damaged."""
