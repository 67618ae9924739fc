"""Copying a version to another dataset, with nothing that only other versions need."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from arrayfs.core.base.errors import Changed, Damaged, Uncertain
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets import repack
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.documents import Catalogue, manifest_name
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repack import END_BYTES, VOLUMES_AT_ONCE, Inventory, LiveRange
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.tempdb import indexed_places, tempdb_errors
from arrayfs.core.datasets.transaction import DatasetTransaction
from arrayfs.core.datasets.volumes import TABLE, VALUES, StoredVolume
from arrayfs.core.stores.backend import Condition

_ATTEMPTS = 100


@dataclass
class CopyResult:
    version: Version
    """The version as the destination's catalogue lists it."""
    sent_volumes: int
    sent_bytes: int
    present_volumes: int


async def copy(
    version: Version, destination: Repository, meter: Meter, *, force: bool = False
) -> CopyResult:
    """With `force`, the version's tags are taken from others that have them there."""
    transaction = _Copy(destination, version, meter)
    try:
        with tempdb_errors():
            return await transaction.run(force)
    finally:
        await transaction.close()


class _Copy(DatasetTransaction):
    def __init__(self, destination: Repository, version: Version, meter: Meter) -> None:
        super().__init__(destination)
        self._version = version
        self._meter = meter
        self._sent: list[int] = []
        """The size of each bag that was uploaded."""

    async def run(self, force: bool) -> CopyResult:
        version, identity, there = self._version, self._version.entry.id, self.folder
        unmoved = () if force else version.entry.tags
        self.repository.check_tags_free(await self.begin(), unmoved, identity)
        self._meter.begin("Reading the table", version.manifest.rows, "rows")
        await repack.mark_live([version], self.db, self._meter.advance)
        inventories = [await Inventory.take(there, name, self.db) for name in (VALUES, TABLE)]
        volumes = [(each, volume) for each in inventories for volume in each.live_volumes()]
        (size,) = self.db.execute("SELECT total(size) FROM live").fetchone()
        self._meter.begin("Copying", int(size), "bytes")
        await for_each(lambda each: self._send(*each), volumes, VOLUMES_AT_ONCE)
        manifest = await Repository(version.folder).manifest_bytes(version.entry)
        if not await there.fresh().has(manifest_name(identity)):
            await there.write(manifest_name(identity), manifest, replaces=Condition.ANY)

        async def edit(catalogue: Catalogue) -> Version:
            self.repository.check_tags_free(catalogue, unmoved, identity)
            entry = catalogue.with_id(identity) or catalogue.add(identity)
            entry.removed = None
            for tag in version.entry.tags:
                catalogue.put_tag(tag, entry)
            return Version(there, entry, version.manifest, entry is catalogue.latest)

        count = len(self._sent)
        return CopyResult(await self.publish(edit), count, sum(self._sent), len(volumes) - count)

    async def _send(self, inventory: Inventory, volume: bytes) -> None:
        """Uploads what the destination lacks of a volume. A whole volume keeps its name."""
        live, there = inventory.live_ranges(volume), await inventory.map_of(volume)
        missing = [each for each in live if not there.extent_of(each.offset, each.size)]
        extents = []
        if is_cut_short := bool(missing and inventory.bag_size(volume)):
            missing = live
        elif inventory.subdir == VALUES:
            extents = await self._find_in_index(inventory, missing)
            present = {each.offset for each in extents}
            missing = [each for each in missing if each.offset not in present]
        size = sum(each.size for each in missing)
        self._meter.advance(sum(each.size for each in live) - size)
        if missing:
            source = StoredVolume(self._version.folder, inventory.subdir, volume)
            whole, size = await source.whole(), size + END_BYTES * len(missing)
            is_whole = whole is not None and whole.size == size
            bag = volume if is_whole else os.urandom(ID_BYTES)
            if is_cut_short and not is_whole:
                name = inventory.folder.locate(inventory.bag_name(volume))
                raise Damaged(f"{name}: it is cut short; delete it, and copy its versions again")
            await repack.write_bag(source, missing, inventory, bag, self._meter.advance)
            self._sent.append(size)
            extents += [] if is_whole else repack.packed(missing, bag)
        if extents:
            await _add_to_map(inventory, volume, extents)

    async def _find_in_index(self, inventory: Inventory, values: list[LiveRange]) -> list[Extent]:
        """Finds values that the destination has in other volumes, as after a build of its own."""
        places = await indexed_places([each.digest for each in values], await self.index())
        maps = {v: await inventory.map_of(v) for v in {volume for volume, _ in places.values()}}
        extents = []
        for each in values:
            if each.digest in places:
                volume, offset = places[each.digest]
                if place := maps[volume].extent_of(offset, each.size):
                    extents.append(place._replace(offset=each.offset))
        return extents


async def _add_to_map(inventory: Inventory, volume: bytes, extents: Sequence[Extent]) -> None:
    """Retries, because another copy may be adding to the map too. Either's extents are valid."""
    name, new = map_name(inventory.subdir, volume), VolumeMap(extents)
    for _ in range(_ATTEMPTS):
        old, stored = await read_map(inventory.folder.fresh(), name)
        try:
            await inventory.folder.write(name, old.overlaid(new).dump(), replaces=stored)
        except (Changed, Uncertain):
            continue
        return
    raise Changed(f"{inventory.folder.locate(name)}: other writers came first {_ATTEMPTS} times")
