"""Writing to a dataset: holding a lease, storing each value once, and publishing or aborting."""

import hashlib
import os
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TypeVar

import trio

from arrayfs.core.base.errors import BadRequest, Changed, brief
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each, gather
from arrayfs.core.datasets.btree import BTree
from arrayfs.core.datasets.cells import BlobRef, Pending
from arrayfs.core.datasets.documents import CATALOGUE, MANIFESTS, Catalogue
from arrayfs.core.datasets.leases import LEASES, WRITER, Lease
from arrayfs.core.datasets.links import pin_remote, stat_remote
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.datasets.tempdb import TempDatabase
from arrayfs.core.datasets.values import Link
from arrayfs.core.datasets.volumes import INDEX, SUBDIRS, VALUES, VolumeWriter, digest_of
from arrayfs.core.io.folder import Folder
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.uploads import FileUpload

T = TypeVar("T")

_CLEANING_SECONDS = 20
_OWN_NAMES = (CATALOGUE, MANIFESTS, LEASES, *SUBDIRS)
_HASHED_BYTES = 2 * MiB  # This much is hashed in one job of a worker thread.


async def check_destination(repository: Repository) -> Catalogue:
    """Refuses a folder that holds something else, as when two arguments are swapped."""
    catalogue, stored = await repository.stored_catalogue(fresh=True)
    if stored is Condition.ABSENT:
        async with aclosing(repository.folder.fresh().entries()) as entries:
            async for entry in entries:
                if entry.name not in _OWN_NAMES and not entry.name.startswith("."):
                    raise BadRequest(
                        f"{repository.name}: it is no versioned dataset, and holds other things, "
                        f"such as {brief(entry.name)}; name a new or an empty folder"
                    )
    return catalogue


class DatasetTransaction:
    """Holds a writer's lease and uploads. Use it from one task at a time, and `close` it."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.folder = repository.folder
        self.db = TempDatabase()
        self.writers = {subdir: VolumeWriter(self.folder, subdir) for subdir in SUBDIRS}
        self._lease: Lease | None = None
        self._start: Catalogue | None = None
        self._may_be_published = False

    async def begin(self) -> Catalogue:
        """Takes the lease once. Returns the catalogue of that moment, whose data `gc` spares."""
        if self._start is None:
            if self._lease is None:
                await check_destination(self.repository)
                self._lease = Lease(self.folder, WRITER)
            await self._lease.take()
            await self._lease.wait_for_collectors()
            self._start, _ = await self.repository.stored_catalogue(fresh=True)
        return self._start

    async def index(self) -> BTree:
        """The index of content, as it was when the transaction began."""
        return BTree(self.folder, INDEX, (await self.begin()).index)

    async def store(self, pending: Sequence[Pending]) -> None:
        """Gives each value its `cell`: where an equal value already lies, or in a new volume."""
        await pin_links(self.folder, pending)
        index = await self.index()
        in_memory = [(value, value.source) for value in pending if isinstance(value.source, bytes)]
        await _hash(self.folder, in_memory)
        places = await self.db.places([value.digest for value, _ in in_memory], index)
        new = []
        for value, data in in_memory:
            if not (place := places.get(value.digest)):
                place = places[value.digest] = await self.writers[VALUES].add(data)
                new.append((value.digest, *place, len(data)))
            value.cell = BlobRef(value.type, value.role, len(data), value.digest, *place)
        self.db.remember(new)
        for value in pending:
            if isinstance(value.source, str):
                await self._store_file(index, value, value.source)

    async def _store_file(self, index: BTree, value: Pending, path: str) -> None:
        """Stores a large file. It is read twice: to learn whether it is new, and to send it."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise BadRequest(f"cannot read {path}: {error.strerror}") from error
        try:
            before, hasher = os.fstat(descriptor), hashlib.sha256()
            size = before.st_size

            def read_through() -> None:
                for piece in FileUpload(descriptor, size).pieces():
                    trio.from_thread.check_cancelled()
                    hasher.update(piece)

            await trio.to_thread.run_sync(read_through)
            digest = hasher.digest()
            known = (await self.db.places([digest], index)).get(digest)
            place = known or await self.writers[VALUES].add_alone(_LoneBag(descriptor, size), size)
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        if (after.st_size, after.st_mtime_ns) != (size, before.st_mtime_ns):
            raise Changed(f"{path}: it changed while it was being stored")
        if not known:
            self.db.remember([(digest, *place, size)])
        value.cell = BlobRef(value.type, value.role, size, digest, *place)

    async def publish(self, edit: Callable[[Catalogue], Awaitable[T]]) -> T:
        """Calls `Repository.change`, and adds the values that were stored to the index."""
        start = await self.begin()

        async def checked(catalogue: Catalogue) -> T:
            if catalogue.collections != start.collections:
                raise Changed(
                    f"{self.repository.name}: gc took this writer for dead, since it had not been "
                    "heard from, and may have deleted its data; run it again"
                )
            result = await edit(catalogue)
            index = BTree(self.folder, INDEX, catalogue.index)
            catalogue.index = await self.db.indexed(index, self.writers[INDEX], only=False)
            self._may_be_published = True
            return result

        return await self.repository.change(checked)

    async def close(self) -> None:
        with trio.move_on_after(_CLEANING_SECONDS, shield=True):
            for writer in () if self._may_be_published else self.writers.values():
                await writer.discard()
            if self._lease:
                await self._lease.release()
        self.db.close()


async def pin_links(folder: Folder, pending: Sequence[Pending]) -> None:
    links = [(v, v.source) for v in pending if isinstance(v.source, Link) and not v.cell]
    urls = list(dict.fromkeys(link.url for _, link in links))
    found = dict(zip(urls, await gather(partial(stat_remote, folder), urls), strict=True))
    for value, link in links:
        value.cell = pin_remote(link, found[link.url], value.type, value.role)


async def _hash(folder: Folder, in_memory: Sequence[tuple[Pending, bytes]]) -> None:
    jobs: list[list[tuple[Pending, bytes]]] = []
    size = _HASHED_BYTES
    for item in in_memory:
        if size >= _HASHED_BYTES:
            jobs.append([])
            size = 0
        jobs[-1].append(item)
        size += len(item[1])

    def run(job: list[tuple[Pending, bytes]]) -> None:
        for value, data in job:
            value.digest = digest_of(data)

    await for_each(lambda job: folder.engine.compute(partial(run, job), _HASHED_BYTES), jobs, 16)


class _LoneBag(FileUpload):
    """A file, and after it the index that makes it a bag of one record."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._tail = struct.pack("<Q", size)
        self._end = size
        super().__init__(descriptor, size + len(self._tail))

    def read(self, offset: int, size: int) -> Bytes:
        if offset >= self._end:
            return self._tail[offset - self._end :][:size]
        return super().read(offset, min(size, self._end - offset))
