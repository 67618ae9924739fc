"""The interface of a kind of store: blocking calls that try once. `Store` adds the retries."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from arrayfs.core.base.errors import Changed, ReadOnly
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.uploads import Bytes, Upload


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    size: int
    generation: str
    """An opaque version that changes with the object. It is empty if the store gives none."""
    mtime_ns: int
    unpacked: bool = False
    """The object is stored with `Content-Encoding: gzip`, and `size` is that of its content."""


class Condition(Enum):
    ABSENT = auto()
    ANY = auto()


Expected = ObjectInfo | Condition
"""What a write or a delete must find under its key."""


def check_expected(subject: str, found: ObjectInfo | None, expected: Expected) -> None:
    if isinstance(expected, ObjectInfo):
        if found is None or found.generation != expected.generation:
            raise conflict(subject, expected)
    elif found and expected is Condition.ABSENT:
        raise conflict(subject, expected)


def conflict(subject: str, expected: Expected) -> Changed:
    if expected is Condition.ABSENT:
        return Changed(f"{subject}: another writer has created it")
    return Changed(f"{subject}: another writer has changed or deleted it")


@dataclass(slots=True)
class Change:
    """One write, move or delete, shared by all attempts at it so that it is applied once."""

    key: str
    body: Upload | None
    """A change without `body` or `origin` is a delete. A key that ends in a slash is a folder."""
    expected: Expected
    origin: tuple[str, Expected] | None = None
    """The key to move here, and what it must hold."""
    context: ReadContext = FOREGROUND
    """Bulk writes yield to reads, as bulk reads do."""
    keeps_origin: bool = False
    """Copy and do not move. Only an object store can."""
    applied: bool = False
    result: ObjectInfo | None = None


class Span(NamedTuple):
    """Bytes of an object, as in a slice: `Span(-n)` is the last n. It may reach past the end."""

    start: int = 0
    stop: int | None = None

    def within(self, size: int) -> range:
        return range(size)[self.start : self.stop]


WHOLE = Span()


@dataclass(frozen=True, slots=True)
class Listing:
    """One page of what lies directly under a prefix. Pages should come in key order."""

    objects: dict[str, ObjectInfo]
    """The objects, each named by the part of its key after the prefix."""
    folders: list[str]
    """The folders, named in the same way and without the closing slash."""
    cursor: object | None
    """Where the next page starts; None on the last."""
    age: float = 0
    """Seconds since the names were read, if that was before this page was asked for."""
    scan: object = None
    """Later pages come sooner for as long as somebody keeps this. `sys.getsizeof` measures it."""
    working_memory: int = 0
    """The bytes that making the next page takes, if they are many."""


@dataclass(frozen=True, slots=True)
class Download:
    """An answer to a read. It may cover more than was asked for, if ranges are ignored."""

    size: int | None
    """The size of the whole object, or None if only reading to the end will tell."""
    generation: str
    mtime_ns: int
    offset: int
    """Where in the object `readinto` starts."""
    readinto: Callable[[memoryview], int]
    """Fills a buffer and returns the count, which is 0 only at the proper end of the reply."""
    gzipped: bool = False
    """The object is stored with `Content-Encoding: gzip`, and these are the stored bytes."""


@dataclass(frozen=True, slots=True)
class Fetched:
    """Bytes of one version of an object."""

    data: Bytes
    info: ObjectInfo
    gzipped: bool = False
    from_disk: bool = False
    """All of it came from the disk cache."""


class Transient(Exception):
    """A temporary failure, after which the request is retried."""


class NotApplied(Transient):
    """The store has certainly not acted on the request, so even a write is safe to repeat."""


class Unchanged(Exception):
    """The object is still at the generation that the caller has."""


class Attempt:
    """Links a blocking call in a thread to the task that may give up on it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.last_progress: float | None = None
        self.abandoned = False
        self.was_cut = False
        self.sent = 0.0
        """When a request last went out over a network, or 0 if none did."""
        self.last_received = 0.0
        self.longest_wait = 0.0
        """The longest time spent waiting for the head of a reply, or for more of its body."""
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None
        self._has_unread: Callable[[], bool] | None = None

    def progress(self) -> None:
        self.last_progress = time.monotonic()

    def await_reply(self, has_unread: Callable[[], bool]) -> None:
        """Note that the request is sent. `has_unread` tells whether bytes wait to be read."""
        self.sent = self.last_received = time.monotonic()
        self._has_unread = has_unread

    def note_received(self) -> None:
        """Note that bytes arrived. Unlike `progress`, this does not extend the deadline."""
        now = time.monotonic()
        self.longest_wait = max(self.longest_wait, now - self.last_received)
        self.last_received = now

    def cut_if_silent(self) -> bool:
        """Interrupt the call if it waits for the store, but not if it has bytes left to read."""
        with self._lock:
            if self._interrupt and self._has_unread and not self._has_unread():
                self.was_cut = True
                self._interrupt()
        return self.was_cut

    @contextmanager
    def interruptible(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Have `interrupt` called, from another thread, if the attempt is abandoned meanwhile."""
        with self._lock:
            if self.abandoned:
                raise Transient("abandoned")
            self._interrupt = interrupt
        try:
            yield
        finally:
            with self._lock:
                self._interrupt = self._has_unread = None

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
            if self._interrupt:
                self._interrupt()


class Backend(ABC):
    """Methods run in worker threads, many at once. They raise `Transient` or an `ArrayfsError`.

    Keys are relative to the source. A prefix is empty or ends in a slash.
    """

    url: str
    """Names the source in messages, so it holds no secret."""
    realm = ""
    """The endpoint or login that tells apart sources of the same `url`. It may hold a secret."""
    variant = ""
    """What else tells its answers apart in the memory cache. Unlike `realm`, it is never stored."""
    access: object = None
    """The `Access` that it was opened with, which is also used to follow links out of it."""
    remote = True
    """Whether a request is slow enough that listing a folder can beat asking for each name."""
    lists = True
    """Whether this kind of store has listings at all."""
    lists_in_order = True
    """Whether pages are certain to come in key order. Look-alikes of S3 and GCS may use any."""
    writable = False
    """Whether this kind of store takes writes. It may still deny them."""
    clock_ns = -math.inf
    """The store's time at its last reply, if it stamps each object with the time of its arrival."""

    @abstractmethod
    def stat(self, key: str, attempt: Attempt) -> ObjectInfo:
        """Raise NotFound if there is no such object."""

    @abstractmethod
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> AbstractContextManager[Download]:
        """Start a read. `pinned` and `unless` are generations, or empty.

        A backend that can tell raises Changed if the object is not at `pinned`, and Unchanged if
        it is at `unless`. `Store` checks both against the answer anyway.
        """

    @abstractmethod
    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        """Up to `limit` names under `prefix` that start with `stem`, or raise CannotList."""

    def read_spans(
        self, key: str, spans: Sequence[range], pinned: str, attempt: Attempt
    ) -> Sequence[bytes]:
        """Read spans of the `pinned` generation, or raise Changed. Only local stores need it."""
        raise NotImplementedError

    def is_folder(self, prefix: str, attempt: Attempt) -> bool:
        """Whether anything lies under `prefix`."""
        cursor = None
        while True:
            page = self.list(prefix, "", cursor, 1, attempt)
            if page.objects or page.folders or page.cursor is None:
                return bool(page.objects or page.folders)
            cursor = page.cursor

    def apply(self, change: Change, attempt: Attempt) -> None:
        """Make the change unless it is `applied`, or raise Changed.

        Every `writable` backend implements this, except a `CloudBackend`.
        """
        raise NotImplementedError

    def check_writable(self) -> None:
        if not self.writable:
            raise ReadOnly(f"{self.url}: this kind of source cannot be written")

    def check(self, attempt: Attempt) -> None:  # noqa: B027 - optional
        """Raise if the source is unusable in a way that listing it would not show."""

    def close(self) -> None:  # noqa: B027 - optional
        """Close the pooled connections."""

    def locate(self, key: str) -> str:
        """The name of `key` in a message."""
        return f"{self.url.rstrip('/')}/{key}" if key else self.url
