"""A store as the engine uses it: asynchronous, retried, and checked against what was asked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Changed, NotFound, StoreFailed, TooLarge, brief
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.stores.backend import (
    WHOLE,
    Attempt,
    Backend,
    Change,
    Condition,
    Download,
    Expected,
    Listing,
    ObjectInfo,
    Span,
    Transient,
    Unchanged,
)
from arrayfs.core.stores.cloud import CloudBackend
from arrayfs.core.stores.cloud_writes import CloudChange
from arrayfs.core.stores.retry import Retrier
from arrayfs.core.stores.stalls import Stalls
from arrayfs.core.stores.uploads import Data, as_upload

T = TypeVar("T")

_PAGE_NAMES = 1000


@dataclass(frozen=True, slots=True)
class Fetched:
    """Bytes of one version of an object."""

    data: Bytes
    info: ObjectInfo
    gzipped: bool = False
    from_disk: bool = False
    """All of it came from the disk cache."""


class Store:
    def __init__(self, backend: Backend, timeout: float) -> None:
        self.backend = backend
        self.locate = backend.locate
        self.retrier = Retrier(timeout)
        self.fetched_bytes = self.written_bytes = 0
        # A page of a listing may take far longer than an object does.
        self._object_stalls = Stalls() if backend.remote else None
        self._listing_stalls = Stalls() if backend.remote else None

    async def stat(self, key: str) -> ObjectInfo:
        return await self._run(key, partial(self.backend.stat, key), self._object_stalls)

    async def is_folder(self, prefix: str) -> bool:
        return await self._run(
            prefix, partial(self.backend.is_folder, prefix), self._listing_stalls
        )

    async def list(
        self, prefix: str, cursor: object = None, *, stem: str = "", limit: int = _PAGE_NAMES
    ) -> Listing:
        call = partial(self.backend.list, prefix, stem, cursor, limit)
        return await self._run(prefix + stem, call, self._listing_stalls)

    async def check(self) -> None:
        await self._run("", self.backend.check)

    async def read(
        self,
        key: str,
        span: Span = WHOLE,
        *,
        pinned: ObjectInfo | None = None,
        unless: str = "",
        limit: int = limits.FILE_BYTES,
        since: float = math.inf,
    ) -> Fetched:
        """All of `span` that exists, from one version of the object.

        Raises Changed if that version would not be `pinned`, Unchanged if its generation would be
        `unless`, and TooLarge, before fetching, if there are more than `limit` bytes. A cache
        may answer with a version that the store confirmed at `since` or later.
        """
        transfer = _Transfer(self.backend, key, span, pinned, unless, limit)
        fetched = await self._run(key, transfer.attempt, self._object_stalls)
        self.fetched_bytes += len(fetched.data)
        return fetched

    async def read_spans(
        self, key: str, spans: Sequence[range], pinned: ObjectInfo
    ) -> Sequence[bytes]:
        """From a local store, where one hop to a thread for each would cost more than reading."""
        read = self.backend.read_spans
        parts = await self._run(key, lambda attempt: read(key, spans, pinned.generation, attempt))
        self.fetched_bytes += sum(map(len, parts))
        return parts

    async def write(self, key: str, data: Data, *, replaces: Expected) -> ObjectInfo:
        """All or nothing. Raises Changed if the key does not hold what it `replaces`.

        After any other failure, or if cancelled, the write may have been applied.
        """
        body = as_upload(data)
        change = Change(key, body, replaces)
        await self._apply(change)
        self.written_bytes += body.size
        assert change.result
        return change.result

    async def delete(self, key: str, *, expected: Expected = Condition.ANY) -> None:
        """Raises Changed if the key does not hold what is `expected`."""
        await self._apply(Change(key, None, expected))

    async def move(self, old: str, info: ObjectInfo, key: str, *, replaces: Expected) -> ObjectInfo:
        """Give the object `old`, which must be at `info`, another key.

        An object store copies and then deletes, so a failure may leave both keys.
        """
        self._check_key(old)
        change = Change(key, None, replaces, (old, info))
        await self._apply(change)
        assert change.result
        return change.result

    async def make_folder(self, key: str) -> None:
        """In an object store, as a marker object. It may be there already."""
        await self._apply(Change(key + "/", as_upload(b""), Condition.ANY), folder=True)

    async def remove_folder(self, key: str) -> None:
        """The caller has seen it empty."""
        await self._apply(Change(key + "/", None, Condition.ANY), folder=True)

    async def move_folder(self, old: str, key: str) -> None:
        """Only in a store that is not `remote`."""
        self._check_key(old)
        await self._apply(Change(key + "/", None, Condition.ANY, (old, Condition.ANY)), folder=True)

    async def _apply(self, change: Change, folder: bool = False) -> None:
        self._check_key(change.key[:-1] if folder else change.key)
        if isinstance(self.backend, CloudBackend):
            await CloudChange(self.backend, self.retrier, change).apply()
        else:
            await self._run(change.key, lambda attempt: self.backend.apply(change, attempt))

    def _check_key(self, key: str) -> None:
        self.backend.check_writable()
        if "\0" in key or {"", ".", ".."} & set(key.split("/")):
            raise BadRequest(f"{self.locate('')}: {brief(key)} cannot be the name of an object")

    async def _run(self, key: str, call: Callable[[Attempt], T], stalls: Stalls | None = None) -> T:
        return await self.retrier.run(self.locate(key), call, stalls)


@dataclass(frozen=True, slots=True)
class _Partial:
    """What an attempt had received when its reply was cut off."""

    info: ObjectInfo
    buffer: memoryview
    filled: int


class _Transfer:
    """One read, over as many attempts as it takes. A cut-off reply is resumed where it ended."""

    def __init__(
        self,
        backend: Backend,
        key: str,
        span: Span,
        pinned: ObjectInfo | None,
        unless: str,
        limit: int,
    ) -> None:
        self._backend = backend
        self._key = key
        self._span = span
        self._pinned = pinned
        self._unless = unless
        self._limit = limit
        self._partial: _Partial | None = None
        self._furthest = 0

    def attempt(self, attempt: Attempt) -> Fetched:
        partial, span, pinned = self._partial, self._span, self._pinned
        if partial:
            wanted = span.within(partial.info.size)
            span, pinned = Span(wanted.start + partial.filled, wanted.stop), partial.info
        generation = pinned.generation if pinned else ""
        try:
            with self._backend.download(
                self._key, span, generation, self._unless, attempt
            ) as reply:
                self._check_version(reply, pinned)
                if reply.size is None:
                    return self._receive_unsized(reply, attempt)
                return self._receive(reply, reply.size, partial, attempt)
        except (Changed, NotFound) as error:
            if self._pinned:
                raise Changed(f"{self._name}: changed or deleted while it was open") from error
            if partial:
                self._partial = None
                raise Transient("the object changed during the read") from error
            raise

    @property
    def _name(self) -> str:
        return self._backend.locate(self._key)

    def _check_version(self, reply: Download, pinned: ObjectInfo | None) -> None:
        if pinned and reply.size not in (None, pinned.size):
            raise Changed
        if pinned and "" not in (reply.generation, pinned.generation):
            if reply.generation != pinned.generation:
                raise Changed
        elif self._unless and reply.generation == self._unless:
            raise Unchanged

    def _receive(
        self, reply: Download, size: int, partial: _Partial | None, attempt: Attempt
    ) -> Fetched:
        info = self._pinned or ObjectInfo(size, reply.generation, reply.mtime_ns)
        wanted = self._span.within(size)
        self._check_limit(len(wanted))
        buffer = partial.buffer if partial else allocate(len(wanted)).data
        filled = partial.filled if partial else 0
        if wanted:
            self._skip(reply, wanted.start + filled, attempt)
        try:
            while filled < len(wanted):
                count = reply.readinto(buffer[filled:])
                if not count:
                    raise Transient("the reply was cut off")
                filled += count
                self._advance(wanted.start + filled, attempt)
        except Transient:
            # An abandoned thread may still be writing, so its buffer is never handed on.
            if info.generation and not attempt.abandoned:
                self._partial = _Partial(info, buffer, filled)
            raise
        return Fetched(buffer, info, reply.gzipped)

    def _receive_unsized(self, reply: Download, attempt: Attempt) -> Fetched:
        """A reply that states no length is the whole object, and only its end gives the size."""
        start, stop = self._span
        if start < 0 and self._pinned:
            start = max(0, self._pinned.size + start)
        kept, size = bytearray(), 0
        scratch = allocate(MiB).data
        while count := reply.readinto(scratch):
            kept += scratch[:count][
                max(0, start - size) : None if stop is None else max(0, stop - size)
            ]
            size += count
            if start < 0:
                del kept[:start]
            self._check_limit(len(kept))
            self._check_skipped(size - len(kept))
            self._advance(size, attempt)
        if self._pinned and size != self._pinned.size:
            raise StoreFailed(
                f"{self._name}: the server sent {size} bytes of an object of {self._pinned.size}"
            )
        info = self._pinned or ObjectInfo(size, reply.generation, reply.mtime_ns)
        return Fetched(memoryview(kept), info, reply.gzipped)

    def _skip(self, reply: Download, start: int, attempt: Attempt) -> None:
        position = reply.offset
        if position > start:
            raise StoreFailed(f"{self._name}: asked for byte {start} and was sent byte {position}")
        self._check_skipped(start - position)
        while position < start:
            count = reply.readinto(allocate(min(MiB, start - position)).data)
            if not count:
                raise Transient("the reply was cut off")
            position += count
            self._advance(position, attempt)

    def _advance(self, position: int, attempt: Attempt) -> None:
        """Receiving the same bytes again is no progress, or a failing read could go on for ever."""
        if position > self._furthest:
            self._furthest = position
            attempt.progress()

    def _check_limit(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge(
                f"{self._name}: its size, {human_size(size)}, is over the limit of "
                f"{human_size(self._limit)}"
            )

    def _check_skipped(self, size: int) -> None:
        if size > limits.SKIPPED_BYTES:
            raise TooLarge(
                f"{self._name}: the server ignores ranges, so this read would first have to "
                f"fetch more than the limit of {human_size(limits.SKIPPED_BYTES)}"
            )
