"""The one interface for ranges of bytes, and the names under which they are cached."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from arrayfs.core.base.limits import KiB
from arrayfs.core.io.objects import Objects, Target
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND, ReadContext

_PROCESS = os.urandom(8).hex()
_serials = itertools.count()


class ObjectId(NamedTuple):
    """Names bytes in cache keys, in terms that any process would use for the same bytes."""

    source: str
    """The store's URL, and a digest of how it is reached."""
    key: str
    version: str = ""
    """Empty where the name stands for whatever version is current."""

    def derived(self, name: str) -> "ObjectId":
        """The id of something that is made from these bytes alone."""
        return self._replace(key=f"{self.key}/\0{name}")  # No stored key holds a null character.


def unique_id(name: str) -> ObjectId:
    """For what has no stored version, such as the output of a Python function."""
    return ObjectId(_PROCESS, name, str(next(_serials)))


class FetchHint(NamedTuple):
    """What a reader knows of its later reads. It changes the requests, never the bytes."""

    keep: bool = True
    """False if these bytes will not be wanted again, so that they need not be cached."""
    nearby: bool = False
    """What lies next to them is likely to be wanted too."""
    bulk: bool = False
    """Most of the source will be wanted."""
    gap: int = KiB
    """Ranges that are at most this far apart share a request."""


EXACT = FetchHint()
NEARBY = FetchHint(nearby=True)
ONCE = FetchHint(keep=False)


class StoredRange(NamedTuple):
    objects: Objects
    target: Target
    offset: int


class ByteSource(ABC):
    """One version of a run of bytes. Every read sees the same content, or raises Changed."""

    name: str
    """For messages."""
    size: int

    @cached_property
    def id(self) -> ObjectId:
        return unique_id(self.name)

    @abstractmethod
    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        """`ranges` lie within `size`. Nothing is read ahead."""

    async def read_at(
        self, offset: int, size: int, context: ReadContext = FOREGROUND, hint: FetchHint = NEARBY
    ) -> Bytes:
        """One range, as far as the source goes."""
        wanted = range(offset, min(offset + size, self.size))
        return (await self.read_ranges([wanted], context, hint))[0] if wanted else b""

    def is_cached(self, part: range) -> bool:
        """Whether an exact read of `part` would make no request."""
        return False

    def stored(self) -> StoredRange | None:
        """Where it lies, if it is a run of a stored object's bytes."""
        return None
