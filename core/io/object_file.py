"""One version of an object, or a section of it, as a file."""

from collections.abc import Sequence
from functools import partial

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.io.objects import Objects, range_key
from arrayfs.core.io.paged import PagedFile, Plan
from arrayfs.core.io.source import EXACT, FetchHint, ObjectId
from arrayfs.core.io.streams import Piece, Stream
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Reservation
from arrayfs.core.stores.backend import ObjectInfo, Span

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
        store, key = self._objects.store, self._object.key
        if hint.keep and not hint.nearby:
            return await self._objects.read_ranges(
                self._object, self.info, list(map(self._stored, ranges)), hint.gap, context
            )
        if hint.keep or store.backend.remote or len(ranges) == 1:
            return await gather(partial(self._read_pieces, context, hint.keep), ranges)
        async with self._engine.reserve_fetch(sum(map(len, ranges)), context):
            return list(
                await store.read_spans(key, list(map(self._stored, ranges)), self.info, context)
            )

    def is_cached(self, part: range) -> bool:
        return self._engine.cache.get(range_key(self._object, self._stored(part))) is not None

    def discard(self, part: range) -> None:
        self._engine.cache.drop(range_key(self._object, self._stored(part)))

    def _stored(self, part: range) -> range:
        return range(self._part.start + part.start, self._part.start + part.stop)

    async def _read_pieces(self, context: ReadContext, keep: bool, wanted: range) -> Bytes:
        if wanted and not keep and not self._find(wanted.start):
            async with self.reserve(wanted, context):
                return await self.load(wanted, context)
        needs: list[tuple[Piece, range]] = []
        while wanted:
            piece = self._find(wanted.start) or self._piece_for(wanted, Stream(wanted.start))
            needs.append((piece, wanted[: piece.span.stop - wanted.start]))
            wanted = wanted[piece.span.stop - wanted.start :]
        parts = await gather(partial(self._serve, context=context), needs)
        return parts[0] if len(parts) == 1 else b"".join(parts)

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
        part, store = self._stored(span), self._objects.store
        stored = await store.read(
            self._object.key, Span(part.start, part.stop), pinned=self.info, context=context
        )
        self.nearby = stored.from_disk
        return stored.data
