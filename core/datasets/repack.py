"""What `copy` and `gc` share: marking the ranges that versions use, and packing them in bags."""

import hashlib
import itertools
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from typing import NamedTuple, Self

import trio

from arrayfs.core.base.errors import Damaged, StoreFailed, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.btree import Ref
from arrayfs.core.datasets.cells import BlobRef
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.tempdb import TempDatabase
from arrayfs.core.datasets.volumes import TABLE, VALUES, VOLUME_BYTES, StoredVolume, volume_name
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import ONCE, FetchHint
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.uploads import FileUpload, Upload, as_upload

END_BYTES = 8
"""What a bag's tail takes for each record."""
VOLUMES_AT_ONCE = 4

_OURS = re.compile(r"[0-9a-f]{32}\.(bag|map)|[0-9a-f]{64}\.json")
_PART_BYTES = 8 * MiB


class LiveRange(NamedTuple):
    """A value or a page."""

    offset: int
    size: int
    digest: bytes


async def objects_in(folder: Folder, directory: str) -> dict[str, int]:
    """With their sizes. Whatever else somebody has put there is left out."""
    async with aclosing(folder.fresh().child(directory).entries()) as entries:
        return {
            f"{directory}/{entry.name}": entry.info.size
            async for entry in entries
            if entry.info and _OURS.fullmatch(entry.name)
        }


class VolumeListing:
    """The objects that were there when it was listed."""

    def __init__(self, folder: Folder, name: str, sizes: dict[str, int]) -> None:
        self.folder = folder.fresh()
        self.name = name
        self.sizes = sizes

    @classmethod
    async def of(cls, folder: Folder, name: str) -> Self:
        return cls(folder, name, await objects_in(folder, name))

    def bag_size(self, bag: bytes) -> int:
        return self.sizes.get(volume_name(self.name, bag), 0)

    async def map_of(self, volume: bytes) -> VolumeMap:
        """Where a reader would find its bytes."""
        if size := self.bag_size(volume):
            return VolumeMap([Extent(0, size, volume, 0)])
        if (name := map_name(self.name, volume)) not in self.sizes:
            return VolumeMap()
        stored, _ = await read_map(self.folder, name)
        return VolumeMap(e for e in stored.extents if e.span.stop <= self.bag_size(e.bag))


def place_in(found: VolumeMap, offset: int, size: int) -> Extent | None:
    """A record is never split."""
    pieces = found.pieces(range(offset, offset + size))
    return pieces[0] if pieces and len(pieces) == 1 else None


def packed(records: Sequence[LiveRange], bag: bytes) -> list[Extent]:
    """Where `write_bag` puts them."""
    starts = itertools.accumulate((each.size for each in records), initial=0)
    return [Extent(r.offset, r.size, bag, at) for r, at in zip(records, starts, strict=False)]


async def write_bag(
    source: StoredVolume,
    records: Sequence[LiveRange],
    folder: Folder,
    name: str,
    report: Callable[[int], object],
) -> None:
    """`records` are in order. Each is checked, since damage must not spread."""
    extents = packed(records, b"bag")
    tail = struct.pack(f"<{len(extents)}Q", *(each.span.stop for each in extents))
    size = extents[-1].span.stop
    runs = [range(each.offset, each.offset + each.size) for each in VolumeMap(extents).extents]
    parts = [run[at : at + _PART_BYTES] for run in runs for at in range(0, len(run), _PART_BYTES)]

    async def fetch(part: range) -> Bytes:
        data = await (await source.stored_section(part)).read_at(0, len(part), hint=ONCE)
        report(len(part) // 2)
        return data

    def check(body: Upload) -> None:
        for record, extent in zip(records, extents, strict=True):
            digest = hashlib.sha256()
            for piece in body.pieces(range(body.size)[extent.at : extent.span.stop]):
                digest.update(piece)
            if digest.digest() != record.digest:
                raise Damaged(
                    f"{source.name}: what lies at byte {record.offset} does not match its checksum"
                )

    async def send(body: Upload) -> None:
        await trio.to_thread.run_sync(check, body)
        await folder.write(name, body, replaces=Condition.ANY)
        report(size - sum(len(part) // 2 for part in parts))

    if size <= 2 * VOLUME_BYTES:
        if len(parts) > 2 * VOLUMES_AT_ONCE:  # Scattered, so a request for each would be slow.
            hint = FetchHint(bulk=4 * size > parts[-1].stop - parts[0].start)
            found = await source.read_ranges(parts, FOREGROUND, hint)
            report(sum(len(part) // 2 for part in parts))
        else:
            found = await gather(fetch, parts)
        await send(as_upload([b"".join([*found, tail])]))
        return
    try:
        with tempfile.TemporaryFile() as spool:
            for at in range(0, len(parts), VOLUMES_AT_ONCE):
                found = await gather(fetch, parts[at : at + VOLUMES_AT_ONCE])
                await trio.to_thread.run_sync(spool.writelines, found)
            spool.write(tail)
            spool.flush()
            await send(FileUpload(spool.fileno()))
    except OSError as error:
        raise StoreFailed(f"cannot hold {source.name} in TMPDIR: {error.strerror}") from error


async def mark_live(
    versions: Iterable[Version], tempdb: TempDatabase, report: Callable[[int], object]
) -> None:
    """`tempdb` is told every value, and `report` how many more rows have been dealt with."""
    tempdb.db.execute("""CREATE TABLE live (directory, volume, offset, size, digest,
        PRIMARY KEY (directory, volume, offset, size, digest)) WITHOUT ROWID""")
    note = "INSERT OR IGNORE INTO live VALUES (?, ?, ?, ?, ?)"

    def is_visited(ref: Ref) -> bool:
        page = TABLE, ref.volume, ref.offset, ref.size, ref.digest
        if visited := not tempdb.db.execute(note, page).rowcount:
            report(ref.entries)
        return visited

    for version in versions:
        async for ref, page in version.table.walk(is_visited):
            if ref.height:
                await trio.lowlevel.checkpoint()
                continue
            with naming(version.folder.locate(volume_name(TABLE, ref.volume))):
                files = cells.files_in(list(map(cells.unpack_row, page.items)), -1)
                stored = [cell for cell in files if isinstance(cell, BlobRef)]
            values = ((VALUES, c.volume, c.offset, c.size, c.digest) for c in stored if c.size)
            tempdb.db.executemany(note, values)
            tempdb.remember((cell.digest, cell.volume, cell.offset, cell.size) for cell in stored)
            report(ref.entries)


def live_volumes(tempdb: TempDatabase, directory: str) -> list[bytes]:
    query = "SELECT DISTINCT volume FROM live WHERE directory = ?"
    return [volume for (volume,) in tempdb.db.execute(query, (directory,))]


def live_ranges(tempdb: TempDatabase, directory: str, volume: bytes) -> list[LiveRange]:
    query = (
        "SELECT offset, size, digest FROM live WHERE directory = ? AND volume = ? ORDER BY offset"
    )
    return list(map(LiveRange._make, tempdb.db.execute(query, (directory, volume))))
