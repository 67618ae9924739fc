"""Reading any array that is stored as a grid of chunks: plan, fetch, decode, assemble.

A format says where a chunk is and how to decode it. The rest is here.
"""

import dataclasses
import math
import operator
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

from arrayfs.core.base import limits, trace
from arrayfs.core.base.errors import Changed, Damaged, TooLarge, naming
from arrayfs.core.base.limits import KiB, MiB, human_size
from arrayfs.core.base.tasks import current_purpose, for_each
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.objects import merge_ranges
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.model.needs import Cell as Cell
from arrayfs.core.model.needs import Location as Location
from arrayfs.core.model.needs import Need, needs_of
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import place
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import ObjectInfo, Span
from arrayfs.core.stores.store import Fetched

_CONCURRENT_FETCHES = 96
_RANGE_BLOCK = 64 * KiB  # Ranges of uncompressed chunks are whole blocks, to be of use again.
_RANGE_BYTES = 4 * MiB  # Larger uncompressed chunks are fetched as several ranges at once.
_COPIED_AT_ONCE = 1 * MiB  # That takes less time than a hop to a thread.
_COPY_OVERHEAD = 16 * KiB
_REREADS = 3
_TILE_CHUNKS = 1024
_TILES = 4
PLANNED_CHUNKS = _TILE_CHUNKS * _TILES
"""How many chunks one read has planned at a time."""


class ChunkedArray(Array):
    """The chunk grid is that of `axes`, and starts at index 0."""

    stored_limit: int
    """The most bytes that a stored chunk can have. A format may raise it."""
    working_bytes: int
    """The memory that decoding a chunk takes. A format may raise it."""

    def __init__(
        self,
        folder: Folder,
        format: str,
        axes: Sequence[Axis],
        dtype: DType,
        attributes: Mapping[str, Any],
        fill: NDArray[Any] | None,
        uncompressed: Layout | None = None,
    ) -> None:
        """With no `fill`, an absent chunk is damage. `uncompressed` chunks are read by range."""
        self.chunk_shape = tuple(axis.grid.size for axis in axes)
        self.chunk_bytes = math.prod(self.chunk_shape) * dtype.itemsize
        if uncompressed:
            cell = uncompressed.contiguous_cell(_RANGE_BYTES)
            axes = [dataclasses.replace(a, grid=Grid(n)) for a, n in zip(axes, cell, strict=True)]
        elif self.chunk_bytes > limits.CHUNK_BYTES:
            raise TooLarge(
                f"{folder.locate()}: a decoded chunk of {human_size(self.chunk_bytes)} is over "
                f"the limit of {human_size(limits.CHUNK_BYTES)}"
            )
        super().__init__(folder.engine, folder.locate(), format, axes, dtype, attributes)
        self.folder = folder
        self._cell_bytes = math.prod(grid.size for grid in self.grids) * dtype.itemsize
        self.stored_limit = 2 * self.chunk_bytes + MiB
        self.working_bytes = self.chunk_bytes
        self._fill = fill
        self._uncompressed = uncompressed
        self._token = object()  # Stands for the array in cache keys without keeping it alive.

    @abstractmethod
    async def locate(self, cells: Sequence[Cell]) -> Sequence[Location | None]:
        """Where each chunk would be; None if an index says that it is absent."""

    @abstractmethod
    def decode(self, data: Bytes, cell: Cell) -> NDArray[Any]:
        """The chunk, at least as far as it lies within the array. Runs in a thread."""

    def decode_part(self, data: Bytes, cell: Cell, inside: Region) -> NDArray[Any]:
        """`inside` of the chunk, for a format that can skip the rest."""
        return self.decode(data, cell)[regions.as_index(inside)]

    def decode_into(self, data: Bytes, cell: Cell, inside: Region, out: NDArray[Any]) -> None:
        """`decode_part`, for a format that can write straight into place."""
        values = self.decode_part(data, cell, inside)
        with trace.step("assemble"):
            place(out, values)

    async def fetch(self, name: str) -> Fetched | None:
        """A chunk that is a whole object."""
        return await self.folder.read(name, limit=self.stored_limit)

    def forget(self, name: str) -> None:
        """Distrust what `fetch` has cached for a chunk."""
        self.folder.forget(name)

    def trusted_since(self, name: str) -> float:
        """What `fetch` gave for a chunk before then may be out of date."""
        return self.folder.trusted_since(name)

    def extent(self, cell: Cell) -> tuple[int, ...]:
        """The shape of the part of a chunk that lies within the array."""
        left = map(operator.sub, self.shape, map(operator.mul, cell, self.chunk_shape))
        return tuple(map(min, self.chunk_shape, left))

    def require_every_chunk(self) -> None:
        """For a writer that is known to store them all: an absent chunk is then damage."""
        self._fill = None

    async def describe(self) -> dict[str, Any]:
        return await super().describe() | {"chunks": list(self.chunk_shape)}

    def cost(self, region: Region) -> Cost:
        chunks = math.prod(map(Grid.count, self.grids, region))
        return Cost(chunks, chunks * self._cell_bytes)

    async def read(self, region: Region, out: NDArray[Any]) -> None:
        """Planned a tile at a time, since planning holds memory and the event loop."""

        async def read_tile(tile: Region) -> None:
            await self._read_tile(regions.select(region, tile), out[regions.as_index(tile)])

        chunks = self.cost(region).chunks
        if chunks <= _TILE_CHUNKS:
            await self._read_tile(region, out)
        else:
            elements = out.size * _TILE_CHUNKS // chunks
            await for_each(read_tile, regions.tiles(region, self.grids, elements, out.size), _TILES)

    async def lend(self, region: Region, use: Callable[[NDArray[Any]], None]) -> bool:
        if self.cost(region).chunks > 1:
            return False
        one = np.empty(1, self.dtype)
        outline = np.ndarray(regions.shape_of(region), self.dtype, one, 0, [0] * len(region))
        # An uncompressed chunk is cut into cells from its own start, and `use` needs all at once.
        if self._uncompressed and len(self._needs(region, outline, use)) > 1:
            return False
        await self._read_tile(region, outline, use)
        return True

    async def _read_tile(
        self, region: Region, out: NDArray[Any], use: Callable[[NDArray[Any]], None] | None = None
    ) -> None:
        for rereads in range(_REREADS, -1, -1):
            try:
                return await self._read(self._needs(region, out, use))
            except Changed:  # A shard was replaced between its index and its chunks.
                if not rereads:
                    raise
        return None

    def _needs(
        self, region: Region, out: NDArray[Any], use: Callable[[NDArray[Any]], None] | None
    ) -> list[Need]:
        return needs_of(region, self.shape, self.chunk_shape, self.grids, out, use)

    async def _read(self, wanted: Sequence[Need]) -> None:
        needs, ready, asked = [], [], trio.current_time()
        for need in wanted:
            decoded = self.engine.cache.get(("decoded", self._token, need.cell))
            if decoded and decoded.asked >= self.trusted_since(decoded.name):
                self._check_version(need, decoded.version)
                ready.append((need, decoded.chunk[regions.as_index(need.inside)]))
            else:
                needs.append(need)
        if not needs:
            await self._copy(ready)
            return
        located = []
        for need, location in zip(needs, await self.locate([n.cell for n in needs]), strict=True):
            if location:
                need.location = location
                located.append(need)
            else:
                ready.append((need, self._absent(need)))
        for need in self._worth_keeping(located):
            need.keep, need.asked = True, asked
        if ready:
            await self._copy(ready)
        batches = self._batches(located)
        if len(batches) > 1:  # Cached chunks go first, before fetching the others can evict them.
            batches.sort(key=self._is_cached, reverse=True)
        await for_each(self._read_batch, batches, _CONCURRENT_FETCHES)

    def _batches(self, needs: Sequence[Need]) -> list[list[Need]]:
        """Group `needs` by the request that will serve them."""
        batches: list[list[Need]] = []
        sharded: defaultdict[tuple[str, ObjectInfo], list[Need]] = defaultdict(list)
        for need in needs:
            need.ranged = self._range_to_fetch(need)
            if need.location.pinned:
                sharded[need.location.name, need.location.pinned].append(need)
            else:
                batches.append([need])
        for together in sharded.values():
            runs = merge_ranges([need.stored_range for need in together])
            batches += [[together[index] for index in run] for run in runs]
        return batches

    def _range_to_fetch(self, need: Need) -> range | None:
        layout, location = self._uncompressed, need.location
        if not layout or self.folder.is_cached(*location):
            return None
        if location.part is not None and len(location.part) != layout.size:
            return None  # Decoding it whole gives the error.
        span = layout.span(need.inside)
        start = span.start - span.start % _RANGE_BLOCK
        stop = min(layout.size, span.stop + -span.stop % _RANGE_BLOCK)
        worthwhile = layout.size > _RANGE_BYTES or 2 * (stop - start) <= layout.size
        return range(start, stop) if worthwhile else None

    def _is_cached(self, batch: Sequence[Need]) -> bool:
        return all(
            self.folder.is_cached(need.location.name, need.stored_part, need.location.pinned)
            for need in batch
        )

    async def _read_batch(self, batch: Sequence[Need]) -> None:
        name = batch[0].location.name
        try:
            if self._is_cached(batch):
                await self._assemble(batch, *await self._fetch_batch(batch))
                return
            guess = self.chunk_bytes  # One chunk says nothing of how well the next compresses.
            size = sum(guess if (p := need.stored_part) is None else len(p) for need in batch)
            # The gate stays shut until the bytes are used, but by then the cache counts them.
            async with self.engine.fetching.hold(size):
                with self.engine.cache.charge(size):
                    stored, version = await self._fetch_batch(batch)
                await self._assemble(batch, stored, version)
            # A view may be far larger than its array, by coming back to the same chunks.
            if current_purpose().scan and self.engine.is_scan(
                math.prod(self.shape) * self.dtype.itemsize
            ):
                for need in batch:
                    if not need.is_partial:
                        self.folder.discard(*need.location)
        except (Changed, Damaged):
            self.forget(name)
            raise

    async def _fetch_batch(self, batch: Sequence[Need]) -> tuple[Sequence[Bytes] | None, str]:
        """The stored bytes of each need, or None for an absent object; and their version."""
        need = batch[0]
        name, _, pinned = need.location
        if pinned:
            parts = [each.stored_range for each in batch]
            return await self.folder.read_parts(name, parts, pinned), pinned.generation
        if need.ranged and self._uncompressed:
            span = Span(need.ranged.start, need.ranged.stop)
            fetched = await self.folder.read(name, span, limit=limits.CHUNK_BYTES)
            if fetched and fetched.info.size != self._uncompressed.size:
                # Damaged, or stored with a content encoding, which a range past its end hides.
                need.ranged = None
                return await self._fetch_batch(batch)
        else:
            try:
                fetched = await self.fetch(name)
            except TooLarge as error:
                raise Damaged(f"{error}, for a chunk of {human_size(self.chunk_bytes)}") from error
        return ([fetched.data], fetched.info.generation) if fetched else (None, "absent")

    async def _assemble(
        self, batch: Sequence[Need], stored: Sequence[Bytes] | None, version: str
    ) -> None:
        for need in batch:
            self._check_version(need, version)
        if stored is None:
            await self._copy([(need, self._absent(need)) for need in batch])
            return
        direct = []
        for need, data in zip(batch, stored, strict=True):
            if need.keep:
                chunk = await self._decode_and_keep(need, data, version)
                await self._copy([(need, chunk[regions.as_index(need.inside)])])
            else:
                direct.append((need, data))
        if direct:
            size = max(
                self.working_bytes * (not self._uncompressed), sum(len(d) for _, d in direct)
            )
            await self.engine.compute(partial(self._decode_into, direct), size)

    def _worth_keeping(self, needs: Sequence[Need]) -> Sequence[Need]:
        """Small reads tend to come back to a chunk. A stream takes all it needs in one visit."""
        if current_purpose().streaming or self._uncompressed:
            return ()
        partly_read = [need for need in needs if need.is_partial]
        room = self.engine.budget // (2 if len(needs) == 1 else 8)
        return partly_read if len(partly_read) * self.chunk_bytes <= room else ()

    async def _decode_and_keep(self, need: Need, data: Bytes, version: str) -> NDArray[Any]:
        """A chunk that was distrusted, but has not changed, is not decoded again."""
        key, name = ("decoded", self._token, need.cell), need.location.name
        known: _Decoded | None = self.engine.cache.get(key)
        if known and version and known.version == version:
            chunk = known.chunk
        else:
            decode = partial(self.decode, data, need.cell)
            with naming(self._describe_chunk(need)):
                chunk = await self.engine.flights.share(
                    (key, version), partial(self.engine.compute, decode, self.working_bytes)
                )
        asked = min(need.asked, self.trusted_since(name))
        self.engine.cache.put(key, _Decoded(chunk, version, name, asked), self.chunk_bytes)
        return chunk

    def _decode_into(self, pairs: Sequence[tuple[Need, Bytes]]) -> None:
        for need, data in pairs:
            with naming(self._describe_chunk(need)):
                if need.ranged and self._uncompressed:
                    need.give(self._uncompressed.view(data, need.inside, need.ranged.start))
                elif need.use:
                    need.give(self.decode_part(data, need.cell, need.inside))
                else:
                    self.decode_into(data, need.cell, need.inside, need.out)

    async def _copy(self, pairs: Sequence[tuple[Need, NDArray[Any]]]) -> None:
        def copy() -> None:
            with trace.step("assemble"):
                for need, values in pairs:
                    need.give(values)

        size = sum(need.out.nbytes for need, _ in pairs)
        is_quick = size + len(pairs) * _COPY_OVERHEAD <= _COPIED_AT_ONCE
        if is_quick and not (pairs[0][0].use or current_purpose().streaming):
            copy()
        else:
            await self.engine.compute(copy, size // 8)

    def _absent(self, need: Need) -> NDArray[Any]:
        if self._fill is None:
            raise Damaged(f"{self.folder.locate(need.location.name)}: chunk {need.cell} is missing")
        return self._fill

    def _check_version(self, need: Need, version: str) -> None:
        """A file must get the same version each time, even of a chunk that it takes whole.

        Its reader may be halfway through that chunk when the cache lets go of it.
        """
        file = current_purpose().file
        if file is not None:
            key = (self._token, need.cell)
            if self.engine.first_version(file, key, version) != version:
                raise Changed(f"{self.name}: chunk {need.cell} changed while it was being read")

    def _describe_chunk(self, need: Need) -> str:
        name = self.folder.locate(need.location.name)
        return f"{name}, chunk {need.cell}" if need.location.pinned else name


class _Decoded(NamedTuple):
    chunk: NDArray[Any]
    version: str
    name: str
    asked: float
    """It is the chunk as it was then, or later."""
