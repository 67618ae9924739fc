"""Runs a batch of tasks: fetches each chunk, decodes it and puts it in its place.

It knows no format. `execute` is its whole interface.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import trio
from numpy.typing import NDArray

from arrayfs.core.base import trace
from arrayfs.core.base.errors import Changed, Damaged, TooLarge, naming
from arrayfs.core.base.limits import CHUNK_BYTES, KiB, MiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.chunks import ChunkCodec
from arrayfs.core.codecs.compression import DECOMPRESSORS
from arrayfs.core.codecs.delivery import copying
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.objects import merge_ranges
from arrayfs.core.io.plan import Batch, Location
from arrayfs.core.io.source import ByteSource
from arrayfs.core.numeric.placing import place
from arrayfs.core.numeric.regions import Cell, Region, as_index
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import WHOLE, Fetched, Span

Visitor: TypeAlias = Callable[[NDArray[Any]], None]
_CONCURRENT_FETCHES = 96
_RANGE_BLOCK = 64 * KiB  # Ranges are rounded to whole blocks, which later reads can reuse.
RANGE_BYTES = 4 * MiB  # Larger uncompressed chunks are fetched as several ranges at once.
_COPIED_AT_ONCE = 1 * MiB  # Copying this much is quicker than a hop to a thread.
_COPY_OVERHEAD = 16 * KiB  # Starting a copy takes as long as copying this much.
_ABSENT = "absent"  # The version of a chunk that is not stored.


async def execute(
    engine: Engine,
    batch: Batch,
    storage: Folder | ByteSource,
    out: NDArray[Any],
    context: ReadContext,
    visit: Visitor | None = None,
) -> Batch | None:
    """Fill `out`, and give the tasks whose chunks are absent, if there are any.

    `storage` is what the batch names. With `visit`, the values of each task go to it instead, in a
    thread, and `out` only tells their shape and type. Raises Changed if a pinned version is gone.
    """
    run = _Run(engine, batch, storage, context, visit)
    await run.read(out)
    return batch.take(sorted(run.absent)) if run.absent else None


@dataclass(slots=True)
class _Task:
    row: int
    cell: Cell
    extent: tuple[int, ...]
    inside: Region
    out: NDArray[Any]
    location: Location
    codec: ChunkCodec
    ranged: range | None = None
    """The bytes to fetch of an uncompressed chunk, if not all."""
    keep: bool = False
    """Whether to cache the decoded chunk."""

    @property
    def stored_range(self) -> range:
        """For a chunk that is a part of an object: the bytes to fetch of that object."""
        part, ranged = self.location.part or range(0), self.ranged
        return part[ranged.start : ranged.stop] if ranged else part

    @property
    def span(self) -> Span:
        """For a chunk that is a whole object: the bytes to fetch."""
        return Span(self.ranged.start, self.ranged.stop) if self.ranged else WHOLE


class _Request(NamedTuple):
    """Neighbouring parts of one `source`, or a single task that reads an object by its key."""

    tasks: Sequence[_Task]
    source: ByteSource | None = None


class _Decoded(NamedTuple):
    chunk: NDArray[Any]
    version: str
    requested: float
    """The chunk is at least as fresh as this time."""


@dataclass(eq=False)
class _Run:
    """The state of one call of `execute`."""

    engine: Engine
    batch: Batch
    storage: Folder | ByteSource
    context: ReadContext
    visit: Visitor | None
    started: float = field(default_factory=trio.current_time)
    absent: list[int] = field(default_factory=list)

    async def read(self, out: NDArray[Any]) -> None:
        batch, missing, ready = self.batch, [], []
        for row, (cell, start, stop, low, high, extent) in enumerate(batch.tasks.tolist()):
            given = batch.location(row, cell, extent)
            location, inside = given or Location(), tuple(map(range, start, stop, batch.steps))
            index: Any = (*map(slice, low, high), ...)
            codec = batch.codecs[location.codec]
            task = _Task(row, tuple(cell), tuple(extent), inside, out[index], location, codec)
            if given is None:
                ready += self._filled([task])
            elif decoded := self._cached(task):
                self._check_pin(task, decoded.version)
                ready.append((task, decoded.chunk[as_index(inside)]))
            else:
                missing.append(task)
        await self._copy(ready)
        if missing:
            self._choose_kept(missing)
            requests = await self._requests(missing)
            if len(requests) > 1:  # Cached chunks go first, before fetching others evicts them.
                requests.sort(key=self._is_cached, reverse=True)
            await for_each(self._serve, requests, _CONCURRENT_FETCHES)

    def _choose_kept(self, tasks: Sequence[_Task]) -> None:
        """Small reads tend to come back to a chunk. A stream takes all it needs in one visit."""
        if not self.context.streaming:
            partly = [t for t in tasks if t.out.shape != t.extent and not t.codec.layout_under()]
            room = self.engine.budget // (2 if len(tasks) == 1 else 8)
            for task in partly:
                task.keep = len(partly) * self.batch.chunk_bytes <= room

    async def _requests(self, tasks: Sequence[_Task]) -> list[_Request]:
        requests, shared = [], defaultdict(list)
        for task in tasks:
            if task.location.part is None:
                task.ranged = self._range_to_fetch(task, None)
                requests.append(_Request([task]))
            else:
                shared[task.location.key, task.location.pinned].append(task)
        for (key, pinned), together in shared.items():
            source = self.storage
            if isinstance(source, Folder):
                source = await source.pinned(key, pinned, self.context)
            for task in together:
                task.ranged = self._range_to_fetch(task, source)
            runs = merge_ranges([task.stored_range for task in together])
            requests += [_Request([together[index] for index in run], source) for run in runs]
        return requests

    def _range_to_fetch(self, task: _Task, source: ByteSource | None) -> range | None:
        layout = task.codec.layout_under()
        if not layout or self._is_cached(_Request([task], source)):
            return None
        if source and len(task.stored_range) != layout.size:
            return None  # Decoding it whole gives the error.
        span = layout.span(task.inside)
        start = span.start - span.start % _RANGE_BLOCK
        stop = min(layout.size, span.stop + -span.stop % _RANGE_BLOCK)
        worthwhile = layout.size > RANGE_BYTES or 2 * (stop - start) <= layout.size
        return range(start, stop) if worthwhile else None

    def _is_cached(self, request: _Request) -> bool:
        tasks, source = request
        if source:
            return all(source.is_cached(task.stored_range) for task in tasks)
        return self._folder.is_cached(tasks[0].location.key, tasks[0].span, self.context)

    async def _serve(self, request: _Request) -> None:
        tasks, source = request
        try:
            if self._is_cached(request):
                await self._assemble(tasks, *await self._fetch(request))
                return
            if source:
                size = sum(len(task.stored_range) for task in tasks)
            else:  # One chunk says nothing of how well the next compresses.
                size = len(tasks[0].ranged or ()) or self.batch.chunk_bytes
            # The room is held until decoding ends. Once fetched, the cache counts the bytes.
            async with self.engine.fetching.hold(size, self.context):
                with self.engine.cache.charge(size):
                    stored, version = await self._fetch(request)
                await self._assemble(tasks, stored, version)
        except (Changed, Damaged):
            if isinstance(self.storage, Folder):
                for key in self._possible_keys(tasks[0]):
                    self.storage.forget(key)
            raise
        if self.batch.read_once:
            for task in (task for task in tasks if task.out.shape == task.extent):
                if source:
                    source.discard(task.stored_range)
                else:
                    self._folder.discard(task.location.key)

    async def _fetch(self, request: _Request) -> tuple[Sequence[Bytes] | None, str]:
        """The stored bytes of each task, or None for an absent object; and their version."""
        tasks, source = request
        if source:
            parts = [task.stored_range for task in tasks]
            return await source.read_ranges(parts, self.context), self._pinned_version(tasks[0])
        task, fetched = tasks[0], None
        if task.ranged and (layout := task.codec.layout_under()):
            fetched = await self._folder.read(
                task.location.key, task.span, limit=CHUNK_BYTES, context=self.context
            )
            if fetched and fetched.info.size != layout.size:
                # Damaged, or stored with a content encoding, which a range past its end hides.
                task.ranged = None
        if not task.ranged:
            try:
                fetched = await self._fetch_whole(task.location.key)
            except TooLarge as error:
                size = human_size(self.batch.chunk_bytes)
                raise Damaged(f"{error}, for a chunk of {size}") from error
        return ([fetched.data], fetched.info.generation) if fetched else (None, _ABSENT)

    async def _fetch_whole(self, key: str) -> Fetched | None:
        folder, limit, context = self._folder, self.batch.stored_limit, self.context
        if fetched := await folder.read(key, limit=limit, context=context):
            return fetched
        for suffix, compression in self.batch.fallbacks:
            if fetched := await folder.read(key + suffix, limit=limit, context=context):
                # An upload may have labelled a gzip file with its encoding, which is undone by now.
                if fetched.info.unpacked and compression == "gzip":
                    return fetched
                unpack = partial(DECOMPRESSORS[compression], fetched.data, limit)
                with naming(folder.locate(key + suffix)):
                    data = await self.engine.compute(unpack, self.batch.chunk_bytes, context)
                return Fetched(data, fetched.info)
        return None

    async def _assemble(
        self, tasks: Sequence[_Task], stored: Sequence[Bytes] | None, version: str
    ) -> None:
        # With no fill value nothing is served of an absent chunk, so there is nothing to pin.
        if stored or self.batch.fill is not None:
            for task in tasks:
                self._check_pin(task, version)
        if stored is None:
            await self._copy(self._filled(tasks))
            return
        direct = []
        for task, data in zip(tasks, stored, strict=True):
            if task.keep:
                chunk = await self._decode_and_keep(task, data, version)
                await self._copy([(task, chunk[as_index(task.inside)])])
            else:
                direct.append((task, data))
        if direct:
            size = max(self._working_bytes(tasks[0]), sum(len(data) for _, data in direct))
            await self.engine.compute(partial(self._decode, direct), size, self.context)

    def _decode(self, pairs: Sequence[tuple[_Task, Bytes]]) -> None:
        for task, data in pairs:
            with naming(self._describe(task)):
                if task.ranged and (layout := task.codec.layout_under()):
                    self._deliver(task, layout.view(data, task.inside, task.ranged.start))
                elif task.codec.native and not self.visit:
                    wanted = tuple((axis.start, len(axis), axis.step) for axis in task.inside)
                    delivery = copying(task.out.dtype)
                    task.codec.native.decode_into(data, task.extent, wanted, delivery, task.out)
                else:
                    self._deliver(task, task.codec.decode(data, task.extent)[as_index(task.inside)])

    async def _decode_and_keep(self, task: _Task, data: Bytes, version: str) -> NDArray[Any]:
        """A chunk that had to be confirmed, but has not changed, is not decoded again."""
        engine, key = self.engine, self._decoded_key(task)
        known: _Decoded | None = engine.cache.get(key)
        if known and version and known.version == version:
            chunk = known.chunk
        else:
            decode = partial(task.codec.decode, data, task.extent)
            run = partial(engine.compute, decode, self._working_bytes(task), self.context)
            with naming(self._describe(task)):
                chunk = await (engine.flights.share((key, version), run) if version else run())
        requested = min(self.started, self._trusted_since(task))
        engine.cache.put(key, _Decoded(chunk, version, requested), self.batch.chunk_bytes)
        return chunk

    def _filled(self, tasks: Sequence[_Task]) -> list[tuple[_Task, NDArray[Any]]]:
        self.absent += [task.row for task in tasks]
        return [] if (fill := self.batch.fill) is None else [(task, fill) for task in tasks]

    async def _copy(self, pairs: Sequence[tuple[_Task, NDArray[Any]]]) -> None:
        def copy() -> None:
            with trace.step("assemble"):
                for task, values in pairs:
                    self._deliver(task, values)

        if pairs:
            size = sum(task.out.nbytes for task, _ in pairs)
            is_quick = size + len(pairs) * _COPY_OVERHEAD <= _COPIED_AT_ONCE
            if is_quick and not (self.visit or self.context.streaming):
                copy()
            else:
                await self.engine.compute(copy, size // 8, self.context)

    def _deliver(self, task: _Task, values: NDArray[Any]) -> None:
        if not self.visit:
            place(task.out, values)
        elif values.shape == task.out.shape:
            self.visit(values.astype(task.out.dtype, copy=False))
        else:
            self.visit(np.broadcast_to(values, task.out.shape))

    def _check_pin(self, task: _Task, version: str) -> None:
        """A file must get the same version each time, even of a chunk that it takes whole.

        Its reader may be halfway through that chunk when the cache lets go of it.
        """
        pins, key = self.context.pins, (self.batch.storage, task.cell)
        if pins and self.engine.first_version(pins, key, version) != version:
            raise Changed(f"{self._locate()}: chunk {task.cell} changed while it was being read")

    def _decoded_key(self, task: _Task) -> Hashable:
        (source, prefix, version), (key, part, *_) = self.batch.storage, task.location
        coding = task.codec.id, *self.batch.fallbacks
        return "decoded", source, prefix + key, version, part, coding, task.extent

    def _cached(self, task: _Task) -> _Decoded | None:
        decoded: _Decoded | None = self.engine.cache.get(self._decoded_key(task))
        if decoded is None:
            return None
        if task.location.part is not None and (version := self._pinned_version(task)):
            return decoded if decoded.version == version else None
        return decoded if decoded.requested >= self._trusted_since(task) else None

    def _pinned_version(self, task: _Task) -> str:
        pinned = task.location.pinned
        return pinned.generation if pinned else self.batch.storage.version

    def _trusted_since(self, task: _Task) -> float:
        if not isinstance(folder := self.storage, Folder):
            return -math.inf
        return max(folder.trusted_since(key, self.context) for key in self._possible_keys(task))

    def _possible_keys(self, task: _Task) -> list[str]:
        key = task.location.key
        return [key, *[key + suffix for suffix, _ in self.batch.fallbacks]]

    def _working_bytes(self, task: _Task) -> int:
        codec = task.codec
        return 0 if codec.layout_under() else max(self.batch.chunk_bytes, codec.working_size)

    @property
    def _folder(self) -> Folder:
        assert isinstance(self.storage, Folder), "chunks of a byte source must be parts of it"
        return self.storage

    def _locate(self, key: str = "") -> str:
        storage = self.storage
        return storage.locate(key) if isinstance(storage, Folder) else storage.name

    def _describe(self, task: _Task) -> str:
        name = self._locate(task.location.key)
        return name if task.location.part is None else f"{name}, chunk {task.cell}"
