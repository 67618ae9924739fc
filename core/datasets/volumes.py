"""Volumes: immutable files with random names, which hold values or the pages of a tree.

Each is stored as a bag: its records end to end, and then the offsets at which they end.
"""

import bisect
import hashlib
import itertools
import os
import struct
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

import trio

from arrayfs.core.base.errors import ArrayfsError, Changed, Damaged, Denied, NotFound
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.running_digest import RunningDigest
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.io.file import File, JoinedFile
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import EXACT, FetchHint
from arrayfs.core.model.records.prefetch import SMALL_VALUE_BYTES
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.uploads import Data

T = TypeVar("T")
Place: TypeAlias = tuple[bytes, int]
"""A volume, and an offset in it."""

VALUES, TABLE, INDEX = SUBDIRS = "volumes", "table", "index"
"""The folders that hold volumes."""
VOLUME_BYTES = 32 * MiB
_UPLOADS_AT_ONCE = 3


def volume_name(subdir: str, volume: bytes) -> str:
    return f"{subdir}/{volume.hex()}.bag"


def digest_of(data: Bytes) -> bytes:
    return hashlib.sha256(data).digest()


class CheckedVolume(File):
    """A volume that is opened at its first read, so that a fault harms only the values in it.

    A span that was announced with `expect` is checked when it is read whole.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        self.size = 0
        self._engine = folder.engine
        self._unchecked: dict[range, tuple[bytes, str]] = {}

    @abstractmethod
    async def _fetch(
        self, spans: Sequence[range], context: ReadContext, hint: FetchHint
    ) -> list[Bytes]: ...

    @abstractmethod
    async def stored_section(self, span: range) -> File:
        """The file in which `span` lies at present. Its bytes are not checked."""

    def forget(self) -> None:
        """Drops what is known of where its bytes lie, because `gc` may have moved them."""

    def expect(self, span: range, digest: bytes, complaint: str) -> None:
        self._unchecked[span] = digest, complaint

    def section(self, start: int, stop: int) -> File:
        """The span of one value, or of several that lie end to end."""
        whole = range(start, stop)
        if whole not in self._unchecked:
            spans = [span for span in self._unchecked if start <= span.start < span.stop <= stop]
        else:
            spans = [whole] if len(whole) > SMALL_VALUE_BYTES else []  # `read` checks a small one.
        digests = []
        for span in sorted(spans, key=lambda span: span.start):
            expected, complaint = self._unchecked[span]
            part = range(span.start - start, span.stop - start)
            digests.append(RunningDigest(self._engine, part, expected, f"{self.name}: {complaint}"))
        return _Section(self, whole, digests)

    async def read(self, offset: int, size: int) -> Bytes:
        return (await self.read_ranges([range(offset, offset + size)], FOREGROUND))[0]

    async def read_ranges(
        self, spans: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        found = await self._fetch(spans, context, hint)

        def check() -> None:
            for span, data in zip(spans, found, strict=True):
                if (expected := self._unchecked.get(span)) and digest_of(data) != expected[0]:
                    raise Damaged(f"{self.name}: {expected[1]}")
                self._unchecked.pop(span, None)

        if self._unchecked:
            await self._engine.compute(check, sum(map(len, spans)), context)
        return found


def check_length(volume: BufferedSource, end: int) -> None:
    if end > volume.size:
        raise Damaged(f"{volume.name}: it has {volume.size} bytes, but {end} are needed")


class StoredVolume(CheckedVolume):
    """A volume, read from the bag of its name or, if there is none, through its map."""

    def __init__(self, folder: Folder, subdir: str, volume: bytes, *, paged: bool = False) -> None:
        super().__init__(folder, folder.locate(volume_name(subdir, volume)))
        self._folder = folder
        self._subdir = subdir
        self._id = volume
        self._paged = paged
        self._bags: dict[bytes, BufferedSource | None] = {}
        self._map: VolumeMap | None = None

    async def whole(self) -> BufferedSource | None:
        try:
            return await self._bag(self._id)
        except Denied:  # S3 denies a missing object to those who may not list.
            with suppress(Denied):
                if (await self._read_map()).extents:
                    self._bags[self._id] = None
                    return None
            raise

    async def stored_section(self, span: range) -> File:
        async def find() -> File:
            (pieces,) = await self._pieces([span])
            bags = [await self._bag_up_to(each.bag, each.span.stop) for each in pieces]
            files = [
                bag.section(each.at, each.span.stop) for bag, each in zip(bags, pieces, strict=True)
            ]
            return files[0] if len(files) == 1 else JoinedFile(self.name, files)

        return await self._retry_if_stale(find)

    def forget(self) -> None:
        self._folder, self._bags, self._map = self._folder.fresh(), {}, None

    async def _fetch(
        self, spans: Sequence[range], context: ReadContext, hint: FetchHint
    ) -> list[Bytes]:
        async def fetch() -> list[Bytes]:
            if all(spans) and (whole := await self.whole()):
                check_length(whole, max(span.stop for span in spans))
                return await whole.read_ranges(spans, context, hint)
            pieces = await self._pieces(spans)
            wanted = defaultdict(list)
            for each in itertools.chain.from_iterable(pieces):
                wanted[each.bag].append(each.span)

            async def read(name: bytes) -> Iterator[Bytes]:
                bag = await self._bag_up_to(name, max(span.stop for span in wanted[name]))
                return iter(await bag.read_ranges(wanted[name], context, hint))

            found = dict(zip(wanted, await gather(read, list(wanted)), strict=True))
            parts = [[next(found[each.bag]) for each in some] for some in pieces]
            return [some[0] if len(some) == 1 else b"".join(some) for some in parts]

        return await self._retry_if_stale(fetch)

    async def _retry_if_stale(self, work: Callable[[], Awaitable[T]]) -> T:
        """Retries uncached, since the cache may predate the version or a `gc` that moved values."""
        try:
            return await work()
        except (Damaged, Changed, NotFound):
            self.forget()
        return await work()

    async def _pieces(self, spans: Sequence[range]) -> list[list[Extent]]:
        if not any(spans) or await self.whole():
            return [[Extent(s.start, len(s), self._id, s.start)] if s else [] for s in spans]
        known = await self._read_map()
        found = [pieces for span in spans if (pieces := known.pieces(span)) is not None]
        if len(found) < len(spans):
            what = "a part of this volume" if known.extents else "this volume"
            raise Damaged(f"{self.name}: {what} of the dataset is missing")
        return found

    async def _read_map(self) -> VolumeMap:
        if (known := self._map) is None:
            known, _ = await read_map(self._folder, map_name(self._subdir, self._id))
            self._map = known
        return known

    async def _bag(self, name: bytes) -> BufferedSource | None:
        if name not in (bags := self._bags):
            bag = await BufferedSource.of(self._folder, volume_name(self._subdir, name))
            bags[name] = bag.paged() if bag and self._paged else bag
        return bags[name]

    async def _bag_up_to(self, name: bytes, end: int) -> BufferedSource:
        if (bag := await self._bag(name)) is None:
            place = self._folder.locate(volume_name(self._subdir, name))
            raise Damaged(f"{place}: this volume of the dataset is missing")
        check_length(bag, end)
        return bag


class _Section(File):
    def __init__(self, volume: CheckedVolume, span: range, digests: list[RunningDigest]) -> None:
        self.name = volume.name
        self.size = len(span)
        self._volume = volume
        self._span = span
        self._digests = digests
        self._file: File | None = None
        self._readers: list[File] = []

    async def _real(self) -> File:
        if self._file is None:
            file = await self._volume.stored_section(self._span)
            self._file = self._file or file
        return self._file

    async def _retry_if_moved(self, work: Callable[[File], Awaitable[T]]) -> T:
        try:
            return await work(await self._real())
        except (Changed, NotFound):
            self._volume.forget()
            self._file = None
        return await work(await self._real())

    async def open(self) -> File:
        async def announce(file: File) -> None:
            await file.open()
            self._readers.append(file)

        await self._retry_if_moved(announce)
        return self

    def close(self) -> None:
        if self._readers:
            self._readers.pop().close()

    async def read(self, offset: int, size: int) -> Bytes:
        data = await self._read_stored(offset, size)
        first = bisect.bisect_right(self._digests, offset, key=lambda each: each.span.stop)
        last = bisect.bisect_left(self._digests, offset + size, key=lambda each: each.span.start)
        for digest in self._digests[first:last]:
            await digest.add(offset, data, self._read_stored)
        return data

    async def _read_stored(self, offset: int, size: int) -> Bytes:
        if self.size > SMALL_VALUE_BYTES:
            return await self._retry_if_moved(lambda file: file.read(offset, size))
        data = await self._volume.read(self._span.start, self.size)
        return data[offset : offset + size]


class VolumeWriter:
    """Fills volumes, and uploads the full ones meanwhile. For one task at a time."""

    def __init__(self, folder: Folder, subdir: str) -> None:
        self.names: list[str] = []
        """The names of all volumes whose upload has begun."""
        self.size = 0
        self._folder = folder
        self._subdir = subdir
        self._id = b""
        self._buffer = memoryview(b"")
        self._ends: list[int] = []
        self._uploads: list[tuple[trio.CancelScope, trio.Event]] = []
        self._error: Exception | None = None

    async def add(self, data: Bytes) -> Place:
        """The volume and the offset at which `data` will lie."""
        if self._ends and self._ends[-1] + len(data) > len(self._buffer):
            await self.seal()
        if not self._ends:
            self._id = os.urandom(ID_BYTES)
            self._buffer = allocate(max(VOLUME_BYTES, len(data))).data
        start = self._ends[-1] if self._ends else 0
        self._buffer[start : start + len(data)] = data
        self._ends.append(start + len(data))
        self.size += len(data)
        return self._id, start

    async def add_alone(self, bag: Data, size: int) -> Place:
        """Upload a whole volume, whose only value has `size` bytes."""
        volume = os.urandom(ID_BYTES)
        self.names.append(name := volume_name(self._subdir, volume))
        await self._folder.write(name, bag, replaces=Condition.ANY)
        self.size += size
        return volume, 0

    async def read_buffered(self, volume: bytes, span: range) -> bytes | None:
        """The bytes if they are still buffered. Else it awaits the uploads and returns None."""
        if self._ends and volume == self._id:
            return bytes(self._buffer[span.start : span.stop])
        await self._wait(0)
        return None

    async def finish(self) -> None:
        """When this returns, all that was added is stored."""
        await self.seal()
        await self._wait(0)

    async def discard(self) -> None:
        """Delete what was uploaded. What this misses is left to `gc`."""
        for scope, _ in self._uploads:
            scope.cancel()
        with suppress(ArrayfsError):
            await self._wait(0)
        with suppress(ArrayfsError):
            while self.names:
                await self._folder.delete(self.names.pop())

    async def seal(self) -> None:
        """Begin the upload of what has been added."""
        if not self._ends:
            return
        await self._wait(_UPLOADS_AT_ONCE - 1)
        ends, scope, done = self._ends, trio.CancelScope(), trio.Event()
        bag: list[Bytes] = [self._buffer[: ends[-1]], struct.pack(f"<{len(ends)}Q", *ends)]
        self.names.append(name := volume_name(self._subdir, self._id))
        self._ends, self._buffer = [], memoryview(b"")

        async def upload() -> None:
            try:
                with scope:
                    await self._folder.write(name, bag, replaces=Condition.ANY)
            except Exception as error:
                self._error = self._error or error
            finally:
                bag.clear()
                done.set()

        self._uploads.append((scope, done))
        self._folder.engine.start_background(upload)

    async def _wait(self, most: int) -> None:
        while len(self._uploads) > most:
            await self._uploads[0][1].wait()
            del self._uploads[0]
        if self._error:
            raise self._error
