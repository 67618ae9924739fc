"""What `copy` and `gc` share: marking the ranges that versions use, and packing them in bags."""

import hashlib
import itertools
import re
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import NamedTuple, Self

import trio

from arrayfs.core.base.errors import Damaged, StoreFailed, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.btree import Ref
from arrayfs.core.datasets.cells import BlobRef, files_in, unpack_row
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
"""The size of each record's entry in the index at the end of a bag."""
VOLUMES_AT_ONCE = 4

_OURS = re.compile(r"[0-9a-f]{32}\.(bag|map)|[0-9a-f]{64}\.json")
_PART_BYTES = 8 * MiB


class LiveRange(NamedTuple):
    """A value or a page that some version uses."""

    offset: int
    size: int
    digest: bytes


async def objects_in(folder: Folder, subdir: str) -> dict[str, int]:
    """The dataset's objects in `subdir`, with their sizes. Foreign files are left out."""
    async with aclosing(folder.fresh().child(subdir).entries()) as entries:
        return {
            f"{subdir}/{entry.name}": entry.info.size
            async for entry in entries
            if entry.info and _OURS.fullmatch(entry.name)
        }


@dataclass
class Inventory:
    """The objects that one subdirectory of volumes held when it was listed."""

    folder: Folder
    subdir: str
    sizes: dict[str, int]
    db: TempDatabase
    """Holds the result of `mark_live`."""

    @classmethod
    async def take(cls, folder: Folder, subdir: str, db: TempDatabase) -> Self:
        sizes = await objects_in(folder, subdir)
        return cls(folder.fresh(), subdir, sizes, db)

    def bag_name(self, bag: bytes) -> str:
        return volume_name(self.subdir, bag)

    def bag_size(self, bag: bytes) -> int:
        return self.sizes.get(self.bag_name(bag), 0)

    def live_volumes(self) -> list[bytes]:
        query = "SELECT DISTINCT volume FROM live WHERE subdir = ?"
        return [volume for (volume,) in self.db.execute(query, (self.subdir,))]

    def live_ranges(self, volume: bytes) -> list[LiveRange]:
        query = "SELECT offset, size, digest FROM live WHERE subdir=? AND volume=? ORDER BY offset"
        return list(map(LiveRange._make, self.db.execute(query, (self.subdir, volume))))

    async def map_of(self, volume: bytes) -> VolumeMap:
        """Where a reader would find the bytes of `volume`."""
        if size := self.bag_size(volume):
            return VolumeMap([Extent(0, size, volume, 0)])
        if (name := map_name(self.subdir, volume)) not in self.sizes:
            return VolumeMap()
        stored, _ = await read_map(self.folder, name)
        return VolumeMap(e for e in stored.extents if e.span.stop <= self.bag_size(e.bag))


def packed(records: Sequence[LiveRange], bag: bytes) -> list[Extent]:
    """The extents at which `write_bag` puts `records` in `bag`."""
    starts = itertools.accumulate((each.size for each in records), initial=0)
    return [Extent(r.offset, r.size, bag, at) for r, at in zip(records, starts, strict=False)]


async def write_bag(
    source: StoredVolume,
    records: Sequence[LiveRange],
    target: Inventory,
    bag: bytes,
    report: Callable[[int], object],
) -> None:
    """Copies sorted `records` to a new bag, checking each digest so that damage cannot spread."""
    extents = packed(records, bag)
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
        await target.folder.write(target.bag_name(bag), body, replaces=Condition.ANY)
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
    versions: Iterable[Version], db: TempDatabase, report: Callable[[int], object]
) -> None:
    """Records in `db` each page and value that `versions` use. `report` gets counts of rows."""
    db.execute("""CREATE TABLE live (subdir, volume, offset, size, digest,
        PRIMARY KEY (subdir, volume, offset, size, digest)) WITHOUT ROWID""")
    note = "INSERT OR IGNORE INTO live VALUES (?, ?, ?, ?, ?)"

    def is_visited(ref: Ref) -> bool:
        page = TABLE, ref.volume, ref.offset, ref.size, ref.digest
        if visited := not db.execute(note, page).rowcount:
            report(ref.entries)
        return visited

    for version in versions:
        async for ref, page in version.table.walk(is_visited):
            if ref.height:
                await trio.lowlevel.checkpoint()
                continue
            with naming(version.folder.locate(volume_name(TABLE, ref.volume))):
                files = files_in(list(map(unpack_row, page.items)), -1)
                stored = [cell for cell in files if isinstance(cell, BlobRef)]
            values = ((VALUES, c.volume, c.offset, c.size, c.digest) for c in stored if c.size)
            db.executemany(note, values)
            db.remember((cell.digest, cell.volume, cell.offset, cell.size) for cell in stored)
            report(ref.entries)
