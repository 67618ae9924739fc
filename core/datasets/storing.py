"""Giving the values of new rows their place: where equal ones already lie, or in a volume."""

import hashlib
import os
import struct
from collections.abc import Sequence
from functools import partial

import trio

from arrayfs.core.base.errors import BadRequest, Changed
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each, gather
from arrayfs.core.datasets.cells import Pending, Stored
from arrayfs.core.datasets.links import pin_remote, stat_remote
from arrayfs.core.datasets.session import Session
from arrayfs.core.datasets.tree import Tree
from arrayfs.core.datasets.values import Link
from arrayfs.core.datasets.volumes import INDEX, VALUES, digest_of
from arrayfs.core.io.folder import Folder
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.stores.uploads import FileUpload

_HASHED_BYTES = 2 * MiB  # In one job.


async def pin_links(folder: Folder, pending: Sequence[Pending]) -> None:
    links = [(v, v.source) for v in pending if isinstance(v.source, Link) and not v.cell]
    urls = list(dict.fromkeys(link.url for _, link in links))
    found = dict(zip(urls, await gather(partial(stat_remote, folder), urls), strict=True))
    for value, link in links:
        value.cell = pin_remote(link, found[link.url], value.type, value.role)


async def store(session: Session, pending: Sequence[Pending]) -> None:
    await pin_links(session.folder, pending)
    index = Tree(session.folder, INDEX, (await session.begin()).index)
    held = [(value, value.source) for value in pending if isinstance(value.source, bytes)]
    await _hash(session.folder, held)
    places = await session.scratch.places([value.digest for value, _ in held], index)
    new = []
    for value, data in held:
        if value.digest not in places:
            places[value.digest] = place = await session.writers[VALUES].add(data)
            new.append((value.digest, *place, len(data)))
        value.cell = Stored(value.type, value.role, len(data), value.digest, *places[value.digest])
    session.scratch.remember(new)
    for value in pending:
        if isinstance(value.source, str):
            await _store_file(session, index, value, value.source)


async def _hash(folder: Folder, held: Sequence[tuple[Pending, bytes]]) -> None:
    jobs: list[list[tuple[Pending, bytes]]] = []
    size = _HASHED_BYTES
    for item in held:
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


async def _store_file(session: Session, index: Tree, value: Pending, path: str) -> None:
    """It is read twice: to learn whether it is new, and to send it."""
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
        known = (await session.scratch.places([digest], index)).get(digest)
        place = known or await session.writers[VALUES].add_alone(_LoneBag(descriptor, size), size)
        after = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if (after.st_size, after.st_mtime_ns) != (size, before.st_mtime_ns):
        raise Changed(f"{path}: it changed while it was being stored")
    if not known:
        session.scratch.remember([(digest, *place, size)])
    value.cell = Stored(value.type, value.role, size, digest, *place)
