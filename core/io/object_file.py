"""One version of an object, or a section of it, as a file."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import trio

from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import CHUNK_BYTES, KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.io.objects import Objects, Target
from arrayfs.core.io.paged import PagedFile, Plan
from arrayfs.core.io.source import EXACT, FetchHint, ObjectId, StoredRange
from arrayfs.core.io.streams import Stream
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Reservation
from arrayfs.core.runtime.jobs import digest
from arrayfs.core.stores.backend import WHOLE, Fetched, ObjectInfo, Span

_RANDOM_BYTES = 128 * KiB
_SMALL_FILE_BYTES = 1 * MiB
_PART_BYTES = 4 * MiB  # Long enough that a request spends more time on bytes than on waiting.


class ObjectFile(PagedFile):
    """The stored bytes, also of an object with a `Content-Encoding`. Reads raise Changed."""

    def __init__(
        self, objects: Objects, id: ObjectId, info: ObjectInfo, part: range | None = None
    ) -> None:
        self._part = range(info.size) if part is None else part
        super().__init__(objects.engine, objects.store.locate(id.key), len(self._part))
        self.id = id if part is None else id.derived(f"{part.start}:{part.stop}")
        self.info = info
        self._objects = objects
        self._object = id
        self._opened_before = False

    async def prepare(self) -> None:
        # The kernel limits the reads in flight, but not the opens. Later opens find the page cache.
        if self.size <= _SMALL_FILE_BYTES and not self._opened_before:
            await self.load_whole()
            self._opened_before = True

    def section(self, start: int, stop: int) -> File:
        return ObjectFile(self._objects, self._object, self.info, self._part[start:stop])

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        """The caller of an exact read has reserved the memory. Other reads reserve their own."""
        if hint.keep and not hint.nearby:
            return await self._read_exact(list(map(self._stored, ranges)), hint.gap, context)
        return await gather(partial(self._read_pieces, context, hint.keep), ranges)

    def is_cached(self, part: range) -> bool:
        return self._objects.has_part(self._target, self._stored(part))

    def stored(self) -> StoredRange | None:
        if self.info.unpacked:
            return None
        return StoredRange(self._objects, self._target, self._part.start)

    @cached_property
    def _target(self) -> Target:
        return Target(self._object.key, self.info, digest(self._object.version))

    def plan(self, wanted: range, free: range, stream: Stream, share: int) -> Plan:
        if stream.is_sequential:
            length = max(_RANDOM_BYTES, min(_PART_BYTES, max(MiB, stream.window // 8), share // 8))
            start = wanted.start
        else:
            length = MiB if stream.reads > 1 and stream.consumed > _RANDOM_BYTES else _RANDOM_BYTES
            start = max(free.start, wanted.start - wanted.start % _RANDOM_BYTES)
        stop = max(start + length, min(wanted.stop, start + _PART_BYTES))
        return Plan(range(start, min(stop, free.stop)))

    def reserve(self, span: range, context: ReadContext) -> Reservation:
        return self._engine.reserve_fetch(len(span), context)

    async def load(self, span: range, context: ReadContext) -> Bytes:
        stored = await self._fetch(self._stored(span), context)
        self.nearby = stored.from_disk
        return stored.data

    def _stored(self, part: range) -> range:
        """Where `part` of this file lies in the object."""
        return range(self._part.start + part.start, self._part.start + part.stop)

    async def _fetch(self, stored: range, context: ReadContext) -> Fetched:
        key, span = self._object.key, Span(stored.start, stored.stop)
        return await self._objects.store.read(key, span, pinned=self.info, context=context)

    async def _read_pieces(self, context: ReadContext, keep: bool, wanted: range) -> Bytes:
        if wanted and not keep and not self._find(wanted.start):
            async with self.reserve(wanted, context):
                return await self.load(wanted, context)
        serve = partial(self._serve, context=context)
        parts = await gather(serve, self._split(wanted, Stream(wanted.start)))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def _read_exact(self, parts: list[range], gap: int, context: ReadContext) -> list[Bytes]:
        """Ranges of the object, each cached by itself. Those close together share a request."""
        if self.info.unpacked:
            content = await self._unpacked(context)
            return [content[part.start : part.stop] for part in parts]
        return list(await self._objects.read_parts([(self._target, parts)], gap, context))

    async def _unpacked(self, context: ReadContext) -> memoryview:
        """The content of an object with a `Content-Encoding`, which can only be fetched whole."""
        for since in (-math.inf, trio.current_time()):  # The cached copy may be an older version.
            whole = await self._objects.read(self._object.key, WHOLE, CHUNK_BYTES, since, context)
            if whole is None:
                break
            if whole.info == self.info:
                return memoryview(whole.data)
        raise Changed(f"{self.name}: changed or deleted while it was open")
