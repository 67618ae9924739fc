"""One version of an object, or a section of it, as a file."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.io.paged import PagedFile, Plan
from arrayfs.core.io.streams import Piece, Stream
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import ObjectInfo, Span
from arrayfs.core.stores.store import Store

_RANDOM_BYTES = 128 * KiB
_SMALL_FILE_BYTES = 1 * MiB
_PART_BYTES = 4 * MiB  # Long enough that a request spends more time on bytes than on waiting.


class ObjectFile(PagedFile):
    """The stored bytes, also of an object with a `Content-Encoding`. Reads raise Changed."""

    def __init__(
        self, engine: Engine, store: Store, key: str, info: ObjectInfo, part: range | None = None
    ) -> None:
        self._part = range(info.size) if part is None else part
        super().__init__(engine, store.locate(key), len(self._part))
        self.info = info
        self._store = store
        self._key = key
        self._opened_before = False

    async def prepare(self) -> None:
        # Opens are not capped by the kernel as reads are. Later, the page cache has the file.
        if self.size <= _SMALL_FILE_BYTES and not self._opened_before:
            await self.load_whole()
            self._opened_before = True

    def section(self, start: int, stop: int) -> File:
        return ObjectFile(self._engine, self._store, self._key, self.info, self._part[start:stop])

    async def read_planned(self, offset: int, size: int, *, keep: bool = True) -> Bytes:
        wanted = range(offset, min(offset + size, self.size))
        if wanted and not keep and not self._find(offset):
            async with self.reserve(wanted):
                return await self.load(wanted)
        needs: list[tuple[Piece, range]] = []
        while wanted:
            piece = self._find(wanted.start) or self._piece_for(wanted, Stream(wanted.start))
            needs.append((piece, wanted[: piece.span.stop - wanted.start]))
            wanted = wanted[piece.span.stop - wanted.start :]
        parts = await gather(self._serve, needs)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def read_local(self, spans: Sequence[range]) -> Sequence[bytes]:
        """Several spans of a file that is not remote. Only the kernel caches them."""
        parts = [self._part[span.start : span.stop] for span in spans]
        async with self._engine.reserve_fetch(sum(map(len, parts))):
            return await self._store.read_spans(self._key, parts, self.info)

    def plan(self, wanted: range, free: range, stream: Stream, share: int) -> Plan:
        if stream.is_sequential:
            length = max(_RANDOM_BYTES, min(_PART_BYTES, max(MiB, stream.window // 8), share // 8))
            start = wanted.start
        else:
            length = MiB if stream.reads > 1 and stream.consumed > _RANDOM_BYTES else _RANDOM_BYTES
            start = max(free.start, wanted.start - wanted.start % _RANDOM_BYTES)
        stop = max(start + length, min(wanted.stop, start + _PART_BYTES))
        return Plan(range(start, min(stop, free.stop)))

    def reserve(self, span: range) -> AbstractAsyncContextManager[None]:
        return self._engine.reserve_fetch(len(span))

    async def load(self, span: range) -> Bytes:
        part = self._part[span.start : span.stop]
        stored = await self._store.read(self._key, Span(part.start, part.stop), pinned=self.info)
        self.nearby = stored.from_disk
        return stored.data
