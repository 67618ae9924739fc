"""Cached reads of objects and their parts, for formats. One fetch serves any number of readers."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import trio

from arrayfs.core.base.errors import Changed, NotFound, naming
from arrayfs.core.base.limits import CHUNK_BYTES, KiB, MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs import compression
from arrayfs.core.io.source import ObjectId
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import WHOLE, Fetched, ObjectInfo, Span, Unchanged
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


class Objects:
    """`Content-Encoding: gzip` is undone here, as the formats' own libraries undo it."""

    def __init__(self, engine: Engine, store: Store, source: str) -> None:
        self.source = source
        self.engine = engine
        self.store = store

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

    async def read_ranges(
        self,
        id: ObjectId,
        pinned: ObjectInfo,
        parts: Sequence[range],
        gap: int,
        context: ReadContext,
    ) -> list[Bytes]:
        """Byte ranges of one version of an object. Those close together share a request."""
        if pinned.unpacked:
            whole = await self.read(id.key, WHOLE, CHUNK_BYTES, -math.inf, context)
            if whole and whole.info != pinned:  # The cached copy may be the older one.
                whole = await self.read(id.key, WHOLE, CHUNK_BYTES, trio.current_time(), context)
            if whole is None or whole.info != pinned:
                raise Changed(f"{self.store.locate(id.key)}: changed or deleted while it was open")
            return [memoryview(whole.data)[part.start : part.stop] for part in parts]
        found: dict[range, Bytes] = {}
        while missing := [part for part in dict.fromkeys(parts) if part not in found]:
            mine, theirs = {}, {}
            for part in missing:
                slot = range_key(id, part)
                if (data := self.engine.cache.get(slot)) is not None:
                    found[part] = data
                elif flight := self.engine.flights.get(slot):
                    theirs[part] = flight
                else:
                    mine[part] = slot
            if mine:
                found |= await self._fetch_parts(id.key, mine, pinned, gap, context)
            for part, flight in theirs.items():
                if await flight.wait():
                    found[part] = flight.value
        return [found[part] for part in parts]

    async def _fetch_parts(
        self,
        key: str,
        slots: dict[range, Hashable],
        pinned: ObjectInfo,
        gap: int,
        context: ReadContext,
    ) -> dict[range, Bytes]:
        parts = list(slots)

        async def fetch(run: list[int]) -> None:
            start, stop = parts[run[0]].start, max(parts[index].stop for index in run)
            span = Span(start, stop)
            whole = (await self.store.read(key, span, pinned=pinned, context=context)).data
            for index in run:
                data = whole[parts[index].start - start : parts[index].stop - start]
                if len(run) > 1:  # A memoryview would keep the whole reply alive, uncounted.
                    copy = allocate(len(data)).data
                    copy[:] = data
                    data = copy
                self.engine.cache.put(slots[parts[index]], data, len(data))
                flights[index].succeed(data)

        with self.engine.flights.lead(list(slots.values())) as flights:
            await for_each(fetch, merge_ranges(parts, gap), 64)
        return {part: flight.value for part, flight in zip(parts, flights, strict=True)}

    def is_cached(self, key: str, span: Span, since: float) -> bool:
        known: _Known | None = self.engine.cache.get(("object", self.source, key, span))
        return known is not None and known.seen >= since

    def discard(self, key: str) -> None:
        self.engine.cache.drop(("object", self.source, key, WHOLE))


def range_key(id: ObjectId, part: range) -> Hashable:
    """Where `read_ranges` keeps a range in the cache."""
    return ("range", *id, part.start, part.stop)
