"""Volumes: immutable bags with random names, which hold values or the pages of a tree."""

import hashlib
import os
import struct
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import trio

from arrayfs.core.bucket.folder import Folder
from arrayfs.core.cache.buffers import Bytes, allocate
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.errors import ArrayfsError, Damaged
from arrayfs.core.files.file import File
from arrayfs.core.limits import MiB
from arrayfs.core.records.volume import ObjectVolume, Volume
from arrayfs.core.records.walker import HELD_BYTES
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.uploads import Data

VALUES, TABLE, INDEX = SHELVES = "volumes", "table", "index"
"""The folders that hold volumes."""
VOLUME_BYTES = 32 * MiB
_UPLOADS_AT_ONCE = 3


def volume_name(shelf: str, volume: bytes) -> str:
    return f"{shelf}/{volume.hex()}.bag"


def digest_of(data: Bytes) -> bytes:
    return hashlib.sha256(data).digest()


async def open_volume(folder: Folder, name: str) -> ObjectVolume:
    # A cached listing may be older than the version that names the volume.
    volume = await ObjectVolume.open(folder, name) or await ObjectVolume.open(folder.fresh(), name)
    if volume is None:
        raise Damaged(f"{folder.locate(name)}: this volume of the dataset is missing")
    return volume


class CheckedVolume(Volume):
    """Opened at the first read, so that a fault harms only the values in it.

    A span that was announced with `expect` is checked when it is read whole.
    """

    file: File

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        self.size = 0
        self.file = _Section(self, range(0))
        self._engine = folder.engine
        self._opened: ObjectVolume | None = None
        self._unchecked: dict[range, tuple[bytes, str]] = {}

    @abstractmethod
    async def _open(self) -> ObjectVolume: ...

    def expect(self, span: range, digest: bytes, complaint: str) -> None:
        self._unchecked[span] = digest, complaint

    async def opened(self, end: int) -> ObjectVolume:
        self._opened = self._opened or await self._open()
        if end > self._opened.size:
            raise Damaged(f"{self.name}: it has {self._opened.size} bytes, but {end} are needed")
        return self._opened

    async def read(self, spans: Sequence[range], *, bulk: bool = False) -> list[Bytes]:
        volume = await self.opened(max(span.stop for span in spans))
        found = await volume.read(spans, bulk=bulk)

        def check() -> None:
            for span, data in zip(spans, found, strict=True):
                if (expected := self._unchecked.get(span)) and digest_of(data) != expected[0]:
                    raise Damaged(f"{self.name}: {expected[1]}")
                self._unchecked.pop(span, None)

        if self._unchecked:
            await self._engine.compute(check, sum(map(len, spans)))
        return found


class StoredVolume(CheckedVolume):
    def __init__(self, folder: Folder, name: str, *, paged: bool = False) -> None:
        super().__init__(folder, folder.locate(name))
        self._folder = folder
        self._key = name
        self._paged = paged

    async def _open(self) -> ObjectVolume:
        volume = await open_volume(self._folder, self._key)
        return volume.paged() if self._paged else volume


class _Section(File):
    def __init__(self, volume: CheckedVolume, span: range) -> None:
        self.name = volume.name
        self.size = len(span)
        self._volume = volume
        self._span = span
        self._file: File | None = None

    def section(self, start: int, stop: int) -> File:
        return _Section(self._volume, range(start, stop))

    async def _real(self) -> File:
        volume = await self._volume.opened(self._span.stop)
        self._file = self._file or volume.file.section(self._span.start, self._span.stop)
        return self._file

    async def open(self) -> File:
        await (await self._real()).open()
        return self

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def read(self, offset: int, size: int) -> Bytes:
        if self.size > HELD_BYTES:
            return await (await self._real()).read(offset, size)
        (data,) = await self._volume.read([self._span])
        return data[offset : offset + size]


class VolumeWriter:
    """Fills volumes, and uploads the full ones meanwhile. For one task at a time."""

    def __init__(self, folder: Folder, shelf: str) -> None:
        self.names: list[str] = []
        """Of all whose upload has begun."""
        self.size = 0
        self._folder = folder
        self._shelf = shelf
        self._id = b""
        self._buffer = memoryview(b"")
        self._ends: list[int] = []
        self._uploads: list[tuple[trio.CancelScope, trio.Event]] = []
        self._error: Exception | None = None

    async def add(self, data: Bytes) -> tuple[bytes, int]:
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

    async def add_alone(self, bag: Data, size: int) -> tuple[bytes, int]:
        """Upload a whole volume, whose only value has `size` bytes."""
        volume = os.urandom(ID_BYTES)
        self.names.append(name := volume_name(self._shelf, volume))
        await self._folder.write(name, bag, replaces=Condition.ANY)
        self.size += size
        return volume, 0

    async def held(self, volume: bytes, span: range) -> bytes | None:
        """Those bytes if they are still in memory; otherwise they can now be read as usual."""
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
        self.names.append(name := volume_name(self._shelf, self._id))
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
