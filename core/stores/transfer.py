"""One read of an object, over as many attempts as it takes."""

from dataclasses import dataclass
from typing import NamedTuple

from arrayfs.core.base.errors import Changed, NotFound, StoreFailed, TooLarge
from arrayfs.core.base.limits import SKIPPED_BYTES, MiB, check_size, human_size
from arrayfs.core.runtime.buffers import allocate
from arrayfs.core.stores.backend import (
    Attempt,
    Backend,
    Download,
    Fetched,
    ObjectInfo,
    Span,
    Transient,
    Unchanged,
)


class ReadRequest(NamedTuple):
    """The arguments of `Store.read`."""

    key: str
    span: Span
    pinned: ObjectInfo | None
    unless: str
    limit: int


@dataclass(frozen=True, slots=True)
class _Partial:
    """What an attempt had received when its reply was cut off."""

    info: ObjectInfo
    buffer: memoryview
    filled: int


class Transfer:
    """A reply that is cut off is resumed where it ended."""

    def __init__(self, backend: Backend, request: ReadRequest) -> None:
        self._backend = backend
        self._key, self._span, self._pinned, self._unless, self._limit = request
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
        check_size(self._name, len(wanted), self._limit)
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
            check_size(self._name, len(kept), self._limit)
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

    def _check_skipped(self, size: int) -> None:
        if size > SKIPPED_BYTES:
            raise TooLarge(
                f"{self._name}: the server ignores ranges, so this read would first have to "
                f"fetch more than the limit of {human_size(SKIPPED_BYTES)}"
            )
