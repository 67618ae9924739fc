"""Copying a version to another dataset, with nothing that only other versions need."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from arrayfs.core.base.errors import Changed, Damaged, Uncertain
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets.btree import BTree
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.documents import Catalogue, VersionEntry, manifest_name
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repack import (
    END_BYTES,
    VOLUMES_AT_ONCE,
    LiveRange,
    VolumeListing,
    live_ranges,
    live_volumes,
    mark_live,
    packed,
    place_in,
    write_bag,
)
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.tempdb import TempDatabase, indexed_places, tempdb_errors
from arrayfs.core.datasets.transaction import Transaction
from arrayfs.core.datasets.volumes import INDEX, TABLE, VALUES, StoredVolume, volume_name
from arrayfs.core.io.folder import Folder
from arrayfs.core.stores.backend import Condition

_ATTEMPTS = 100


@dataclass
class CopyResult:
    version: Version
    """As the destination has it."""
    sent_volumes: int
    sent_bytes: int
    present_volumes: int


async def copy(
    version: Version, destination: Repository, meter: Meter, *, force: bool = False
) -> CopyResult:
    """With `force`, the version's tags are taken from others that have them there."""
    transaction = Transaction(destination)
    try:
        with tempdb_errors():
            return await _copy(version, transaction, meter, force)
    finally:
        await transaction.close()


async def _copy(
    version: Version, transaction: Transaction, meter: Meter, force: bool
) -> CopyResult:
    identity, there = version.entry.id, transaction.folder

    def check_tags(catalogue: Catalogue) -> None:
        with transaction.repository.named():
            for tag in () if force else version.entry.tags:
                catalogue.check_free(tag, identity)

    check_tags(start := await transaction.begin())
    meter.begin("Reading the table", version.manifest.rows, "rows")
    await mark_live([version], transaction.tempdb, meter.advance)
    sender = _Sender(version.folder, transaction.tempdb, BTree(there, INDEX, start.index), meter)
    listings = [await VolumeListing.of(there, name) for name in (VALUES, TABLE)]
    volumes = [(s, volume) for s in listings for volume in live_volumes(transaction.tempdb, s.name)]
    (size,) = transaction.tempdb.db.execute("SELECT total(size) FROM live").fetchone()
    meter.begin("Copying", int(size), "bytes")
    await for_each(lambda each: sender.send(*each), volumes, VOLUMES_AT_ONCE)
    manifest = await Repository(version.folder).manifest_bytes(version.entry)
    if not await there.fresh().has(manifest_name(identity)):
        await there.write(manifest_name(identity), manifest, replaces=Condition.ANY)

    async def edit(catalogue: Catalogue) -> tuple[VersionEntry, bool]:
        check_tags(catalogue)
        entry = catalogue.with_id(identity) or catalogue.add(identity)
        entry.removed = None
        for tag in version.entry.tags:
            catalogue.put_tag(tag, entry)
        return entry, entry is catalogue.latest

    entry, is_latest = await transaction.publish(edit)
    copied = Version(there, entry, version.manifest, is_latest)
    return CopyResult(copied, sender.volumes, sender.size, len(volumes) - sender.volumes)


class _Sender:
    def __init__(self, source: Folder, tempdb: TempDatabase, index: BTree, meter: Meter) -> None:
        self.volumes = 0
        self.size = 0
        self._source = source
        self._scratch = tempdb
        self._index = index
        self._meter = meter

    async def send(self, listing: VolumeListing, volume: bytes) -> None:
        """What the destination lacks of a volume. All of one goes under its own name."""
        needed, there = (
            live_ranges(self._scratch, listing.name, volume),
            await listing.map_of(volume),
        )
        missing = [each for each in needed if not place_in(there, each.offset, each.size)]
        extents = []
        if is_cut_short := bool(missing and listing.bag_size(volume)):
            missing = needed
        elif listing.name == VALUES:
            extents = await self._find_in_index(listing, missing)
            held = {each.offset for each in extents}
            missing = [each for each in missing if each.offset not in held]
        size = sum(each.size for each in missing)
        self._meter.advance(sum(each.size for each in needed) - size)
        if missing:
            source = StoredVolume(self._source, listing.name, volume)
            whole, size = await source.whole(), size + END_BYTES * len(missing)
            is_whole = whole is not None and whole.size == size
            bag = volume if is_whole else os.urandom(ID_BYTES)
            name = volume_name(listing.name, bag)
            if is_cut_short and not is_whole:
                name = listing.folder.locate(volume_name(listing.name, volume))
                raise Damaged(f"{name}: it is cut short; delete it, and copy its versions again")
            await write_bag(source, missing, listing.folder, name, self._meter.advance)
            self.volumes += 1
            self.size += size
            extents += [] if is_whole else packed(missing, bag)
        if extents:
            await _add_to_map(listing, volume, extents)

    async def _find_in_index(
        self, listing: VolumeListing, values: Sequence[LiveRange]
    ) -> list[Extent]:
        """Those that the destination has under other volumes, as after a build of its own."""
        places = await indexed_places([each.digest for each in values], self._index)
        maps = {volume: await listing.map_of(volume) for volume in {v for v, _ in places.values()}}
        extents = []
        for each in values:
            if each.digest in places:
                volume, offset = places[each.digest]
                if place := place_in(maps[volume], offset, each.size):
                    extents.append(place._replace(offset=each.offset))
        return extents


async def _add_to_map(listing: VolumeListing, volume: bytes, extents: Sequence[Extent]) -> None:
    """Another copy may be adding to it too. Where both have a range, either will do."""
    name, new = map_name(listing.name, volume), VolumeMap(extents)
    for _ in range(_ATTEMPTS):
        old, stored = await read_map(listing.folder.fresh(), name)
        try:
            await listing.folder.write(name, old.overlaid(new).dump(), replaces=stored)
        except (Changed, Uncertain):
            continue
        return
    raise Changed(f"{listing.folder.locate(name)}: other writers came first {_ATTEMPTS} times")
