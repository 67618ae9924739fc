"""A scale whose chunks lie in shards: behind a shard index, then a minishard index."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, Damaged, Denied, TooLarge, brief, naming
from arrayfs.core.base.limits import KiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.formats.precomputed.chunks import Scale, ScaleCodec
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import Location, Locations, LocationTable
from arrayfs.core.io.source import ByteSource
from arrayfs.core.model.array import Axis
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import ObjectInfo, Span

_TYPE = "neuroglancer_uint64_sharded_v1"
_ID_BITS = 64
_ENTRY_BYTES = 16
_PAGE_ENTRIES = 256  # A shard index can be huge, so it is read 4 KiB at a time.
_ROW_BYTES = 24
_INDEX_GROWTH = 16  # A guess at what unpacking and parsing a minishard index takes.
_CONCURRENT_INDEXES = 64
_SMALL_CHUNK = 32 * KiB  # Its request costs more than its bytes.
_SCAN_GROWTH = 8


class Sharding:
    """Which shard and minishard hold a chunk."""

    def __init__(self, settings: Mapping[str, Any], grid: Sequence[int]) -> None:
        _choice(settings, "@type", (_TYPE,), _TYPE)
        self._hashed = _choice(settings, "hash", ("identity", "murmurhash3_x86_128")) != "identity"
        self._preshift_bits = _bits(settings, "preshift_bits", _ID_BITS)
        self._minishard_bits = _bits(settings, "minishard_bits", 32)
        self._shard_bits = _bits(settings, "shard_bits", _ID_BITS)
        self.index_size = _ENTRY_BYTES << self._minishard_bits
        self.gzipped_indexes, self.gzipped_data = (
            _choice(settings, key, ("raw", "gzip"), "raw") == "gzip"
            for key in ("minishard_index_encoding", "data_encoding")
        )
        widths = [max(0, count - 1).bit_length() for count in grid]
        if sum(widths) > _ID_BITS:
            raise Damaged(f"a grid of {list(grid)} chunks cannot be numbered in {_ID_BITS} bits")
        # The compressed Morton code: the axes take turns, each while it has bits left.
        turns = [axis for bit in range(max(widths)) for axis in range(3) if bit < widths[axis]]
        self._turns = turns
        self._places = [
            tuple(place for place, turn in enumerate(turns) if turn == axis) for axis in range(3)
        ]

    def box(self) -> tuple[int, ...] | None:
        """The chunks on each axis of the box that a shard holds; None if it holds no box."""
        low = self._preshift_bits + self._minishard_bits
        if self._hashed or low + self._shard_bits < len(self._turns):
            return None
        return tuple(1 << self._turns[:low].count(axis) for axis in range(3))

    def chunk_id(self, cell: Cell) -> int:
        return sum(map(_spread, cell, self._places))

    def place(self, chunk_id: int) -> tuple[str, int]:
        """The shard's name and the minishard's number."""
        code = chunk_id >> self._preshift_bits
        if self._hashed:
            import mmh3

            code = mmh3.mmh3_x86_128_utupledigest(code.to_bytes(8, "little"), 0)[0]
        shard, minishard = divmod(code, 1 << self._minishard_bits)
        digits = -(-self._shard_bits // 4)
        return f"{shard % (1 << self._shard_bits):0{digits}x}.shard", minishard


@lru_cache(4096)
def _spread(index: int, places: tuple[int, ...]) -> int:
    return sum((index >> bit & 1) << place for bit, place in enumerate(places))


def _choice(
    settings: Mapping[str, Any], key: str, known: Sequence[str], default: str | None = None
) -> str:
    value = expect(settings.get(key, default), str, f"the sharding's {key}")
    if value not in known:
        raise Damaged(f"the sharding's {key} is {brief(value)}, not {' or '.join(known)}")
    return value


def _bits(settings: Mapping[str, Any], key: str, most: int) -> int:
    bits = expect(settings.get(key), int, key)
    if not 0 <= bits <= most:
        raise Damaged(f"{key} is {brief(bits)}, not 0 to {most}")
    return bits


class Minishard(NamedTuple):
    ids: NDArray[np.uint64]
    """Sorted."""
    starts: NDArray[np.uint64]
    """From the end of the shard index."""
    sizes: NDArray[np.uint64]

    @classmethod
    def parse(cls, data: Bytes, gzipped: bool) -> "Minishard":
        if gzipped:
            data = compression.gunzip(data, limits.SHARD_INDEX_BYTES)
        if len(data) % _ROW_BYTES:
            raise Damaged(f"wrong size: {len(data)} bytes are no whole number of entries")
        deltas, gaps, sizes = np.frombuffer(data, "<u8").reshape(3, -1)
        # The sums wrap round, which is how chunks out of order are written.
        ids, starts = np.cumsum(deltas), np.cumsum(gaps + sizes) - sizes
        order = np.argsort(ids, kind="stable")
        ids = ids[order]
        if (ids[1:] == ids[:-1]).any():
            raise Damaged("it lists a chunk twice")
        return cls(ids, starts[order], sizes[order])

    def find(self, chunk_id: int) -> tuple[int, int] | None:
        at = self.ids.searchsorted(np.uint64(chunk_id))
        if at == len(self.ids) or int(self.ids[at]) != chunk_id:
            return None
        return int(self.starts[at]), int(self.sizes[at])


class ShardedScale(Scale):
    def __init__(
        self,
        volume: Folder,
        info: Mapping[str, Any],
        settings: Mapping[str, Any],
        axes: Sequence[Axis],
        codec: ScaleCodec,
    ) -> None:
        grid = [axis.grid.count(range(axis.size)) for axis in axes[:3]]
        self.sharding = Sharding(expect(settings["sharding"], dict, "sharding"), grid)
        codec = replace(codec, gzipped=self.sharding.gzipped_data)
        super().__init__(volume, info, settings, axes, codec)

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        wanted = list(map(tuple, cells.tolist()))
        ids = list(map(self.sharding.chunk_id, wanted))
        pages: defaultdict[tuple[str, int], dict[int, list[int]]] = defaultdict(dict)
        for chunk_id in ids:
            name, minishard = self.sharding.place(chunk_id)
            pages[name, minishard // _PAGE_ENTRIES].setdefault(minishard, []).append(chunk_id)
        found: dict[int, Location] = {}
        section = math.prod(axis.grid.count(range(axis.size)) for axis in self.axes[1:])
        scanning = context.streaming and len({cell[1:] for cell in wanted}) == section

        async def search(page: tuple[str, int]) -> None:
            try:
                await self._search(*page, pages[page], found, scanning, context)
            except (Changed, Damaged):
                self.folder.forget(page[0])
                raise

        await for_each(search, list(pages), _CONCURRENT_INDEXES)
        return LocationTable.of([found.get(chunk_id) for chunk_id in ids])

    async def _search(
        self,
        name: str,
        page: int,
        wanted: Mapping[int, list[int]],
        found: dict[int, Location],
        scanning: bool,
        context: ReadContext,
    ) -> None:
        """Add to `found` the chunks that are `wanted`, by minishard, of a page of a shard index."""
        index_size, first = self.sharding.index_size, page * _PAGE_ENTRIES
        span = Span(first * _ENTRY_BYTES, min(index_size, (first + _PAGE_ENTRIES) * _ENTRY_BYTES))
        fetched = await self.folder.read(
            name, span, limit=limits.SHARD_INDEX_BYTES, context=context
        )
        if fetched is None:
            await self._refuse_early_layout(name)
            return
        pinned, subject = fetched.info, self.folder.locate(name)
        if pinned.size < index_size:
            raise Damaged(
                f"{subject}: truncated: {pinned.size} bytes cannot hold an index of {index_size}"
            )
        shard = await self.folder.pinned(name, pinned, context)
        entries = np.frombuffer(fetched.data, "<u8").reshape(-1, 2)

        async def search_minishard(number: int) -> None:
            start, stop = entries[number - first].tolist()
            if start == stop:
                return
            where = f"{subject}, the index of minishard {number}"
            with naming(where):
                part = self._part(start, stop - start, pinned, limits.SHARD_INDEX_BYTES)
            minishard = await self.engine.cached(
                ("minishard", *shard.id, part, self.sharding.gzipped_indexes),
                partial(self._read_minishard, shard, part, where, context),
                lambda loaded: _ROW_BYTES * len(loaded.ids),
            )
            for chunk_id in wanted[number]:
                if entry := minishard.find(chunk_id):
                    with naming(f"{subject}, chunk {chunk_id}"):
                        part = self._part(*entry, pinned, 2 * self.stored_limit)
                    found[chunk_id] = Location(name, part, pinned)
            if scanning:
                await self._fetch_together(shard, minishard, len(wanted[number]), context)

        await for_each(search_minishard, list(wanted), _CONCURRENT_INDEXES)

    async def _refuse_early_layout(self, name: str) -> None:
        """The shards of the format's first layout would seem to be absent, and read as zeros."""
        index = name.removesuffix(".shard") + ".index"
        with suppress(Denied):
            if await self.folder.has(index):
                raise Damaged(
                    f"{self.folder.locate(index)}: separate .index and .data files are not read; "
                    f"join the two, in that order, as {name}"
                )

    async def _fetch_together(
        self, shard: ByteSource, minishard: Minishard, wanted: int, context: ReadContext
    ) -> None:
        """Cache a minishard of small chunks, for a reader who is going through the whole volume.

        Neighbours in x alternate in a shard, so a slab would otherwise make a request a chunk.
        """
        if not 1 < len(minishard.ids) <= _SCAN_GROWTH * wanted:
            return
        starts = [start + self.sharding.index_size for start in minishard.starts.tolist()]
        parts = [range(at, at + n) for at, n in zip(starts, minishard.sizes.tolist(), strict=True)]
        size = sum(minishard.sizes.tolist())
        if size <= _SMALL_CHUNK * len(parts) and all(p and p.stop <= shard.size for p in parts):
            async with self.engine.reserve_fetch(size, context):
                await shard.read_ranges(parts, context)

    def _part(self, start: int, size: int, shard: ObjectInfo, most: int) -> range:
        start += self.sharding.index_size
        if size <= 0:
            raise Damaged("it is empty, or ends before it starts")
        if start + size > shard.size:
            raise Damaged(
                f"truncated: it is at bytes {start} to {start + size}, past the shard's end at "
                f"{shard.size}"
            )
        if size > most:
            raise TooLarge(f"{human_size(size)} is over the limit of {human_size(most)}")
        return range(start, start + size)

    async def _read_minishard(
        self, shard: ByteSource, part: range, subject: str, context: ReadContext
    ) -> Minishard:
        async with self.engine.reserve_fetch(len(part), context):
            (data,) = await shard.read_ranges([part], context)
            with naming(subject):
                parse = partial(Minishard.parse, data, self.sharding.gzipped_indexes)
                return await self.engine.compute(parse, _INDEX_GROWTH * len(data), context)
