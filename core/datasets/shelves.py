"""What `copy` and `gc` share: seeing what a shelf has, and making a bag of some of its records."""

import hashlib
import itertools
import re
import struct
import tempfile
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple, Self

import trio

from arrayfs.core.base.errors import Damaged, StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.volumes import VOLUME_BYTES, StoredVolume, volume_name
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


class Needed(NamedTuple):
    """A value or a page."""

    offset: int
    size: int
    digest: bytes


async def objects_in(folder: Folder, shelf: str) -> dict[str, int]:
    """With their sizes. Whatever else somebody has put there is left out."""
    async with aclosing(folder.fresh().child(shelf).entries()) as entries:
        return {
            f"{shelf}/{entry.name}": entry.info.size
            async for entry in entries
            if entry.info and _OURS.fullmatch(entry.name)
        }


class Shelf:
    """The objects that were there when it was listed."""

    def __init__(self, folder: Folder, name: str, sizes: dict[str, int]) -> None:
        self.folder = folder.fresh()
        self.name = name
        self.sizes = sizes

    @classmethod
    async def listed(cls, folder: Folder, name: str) -> Self:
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


def packed(records: Sequence[Needed], bag: bytes) -> list[Extent]:
    """Where `write_bag` puts them."""
    starts = itertools.accumulate((each.size for each in records), initial=0)
    return [Extent(r.offset, r.size, bag, at) for r, at in zip(records, starts, strict=False)]


async def write_bag(
    source: StoredVolume,
    records: Sequence[Needed],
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
