"""Cached reads of objects at their current version. One fetch serves any number of readers."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import trio

from arrayfs.core.base.errors import NotFound, naming
from arrayfs.core.base.limits import CHUNK_BYTES, KiB, MiB
from arrayfs.core.codecs import compression
from arrayfs.core.io.activity import note_reply
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import WHOLE, Fetched, Span, Unchanged
from arrayfs.core.stores.store import Store

_MERGED_BYTES = 4 * MiB


class _Known(NamedTuple):
    fetched: Fetched | None
    seen: float


def merge_ranges(ranges: Sequence[range], gap: int = KiB) -> list[list[int]]:
    """Group the positions of `ranges` into runs that are each worth one request."""
    runs: list[list[int]] = []
    start = stop = 0
    for index in sorted(range(len(ranges)), key=lambda index: ranges[index].start):
        part = ranges[index]
        if runs and part.start <= stop + gap and part.stop - start <= _MERGED_BYTES:
            runs[-1].append(index)
            stop = max(stop, part.stop)
        else:
            runs.append([index])
            start, stop = part.start, part.stop
    return runs


@dataclasses.dataclass(eq=False)
class Objects:
    """`Content-Encoding: gzip` is undone here, as the formats' own libraries undo it."""

    engine: Engine
    store: Store
    source: str

    async def read(
        self, key: str, span: Span, limit: int, since: float, context: ReadContext
    ) -> Fetched | None:
        """`span` as it was at `since` or later. An older copy is kept if the store confirms it."""
        slot = ("object", self.source, key, span)
        known: _Known | None = self.engine.cache.get(slot)
        if known and known.seen >= since:
            return known.fetched

        async def load() -> Fetched | None:
            now = trio.current_time()
            fetched = await self._fetch(key, span, limit, since, context, known and known.fetched)
            note_reply(self.engine, self.source, key, fetched.info if fetched else None)
            self.engine.cache.put(slot, _Known(fetched, now), len(fetched.data) if fetched else 0)
            return fetched

        return await self.engine.flights.share(slot, load, since)

    async def _fetch(
        self,
        key: str,
        span: Span,
        limit: int,
        since: float,
        context: ReadContext,
        old: Fetched | None,
    ) -> Fetched | None:
        try:
            unless = old.info.generation if old else ""
            fetched = await self.store.read(
                key, span, unless=unless, limit=limit, context=context, since=since
            )
        except Unchanged:
            return old
        except NotFound:
            return None
        if not fetched.gzipped:
            return fetched
        if span != WHOLE:
            whole = await self.read(key, WHOLE, CHUNK_BYTES, since, context)
            return whole and Fetched(bytes(whole.data[span.start : span.stop]), whole.info)
        with naming(self.store.locate(key)):
            data = await self.engine.compute(
                lambda: compression.gunzip(fetched.data, limit), 4 * len(fetched.data), context
            )
        return Fetched(data, dataclasses.replace(fetched.info, size=len(data), unpacked=True))

    def is_cached(self, key: str, span: Span, since: float) -> bool:
        known: _Known | None = self.engine.cache.get(("object", self.source, key, span))
        return known is not None and known.seen >= since

    def discard(self, key: str) -> None:
        self.engine.cache.drop(("object", self.source, key, WHOLE))
