"""Garbage collection: deleting the objects that no live or recoverable version needs.

It marks what the versions refer to, compacts the bags that hold much else, and only then deletes.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import trio

from arrayfs.core.base.errors import Damaged, NotFound
from arrayfs.core.base.tasks import for_each, gather
from arrayfs.core.datasets import repack
from arrayfs.core.datasets.btree import BTree, Ref
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.documents import MANIFESTS, Catalogue, manifest_name, timestamp
from arrayfs.core.datasets.leases import COLLECTOR, LEASES, Lease
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repack import END_BYTES, VOLUMES_AT_ONCE, Inventory, LiveRange
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.datasets.tempdb import TempDatabase, tempdb_errors
from arrayfs.core.datasets.volumes import (
    INDEX,
    TABLE,
    VALUES,
    StoredVolume,
    VolumeWriter,
    volume_name,
)
from arrayfs.core.stores.backend import Condition

KEEP_DAYS = 7
_RELEASING_SECONDS = 20
_WASTE = 0.1  # A bag is rewritten only if more than this share of it is garbage.
_EXTENT_BYTES = 36


@dataclass
class GcResult:
    deleted_objects: int = 0
    freed_bytes: int = 0
    forgotten: list[str] = field(default_factory=list)
    """The removed versions that can no longer be recovered."""
    recoverable: list[str] = field(default_factory=list)
    running: int = 0
    """How many builds, copies and other runs of gc were found. If any, nothing was done."""


async def collect(
    repository: Repository, meter: Meter, *, keep_days: float = KEEP_DAYS, dry_run: bool = False
) -> GcResult:
    """Versions that were removed more than `keep_days` ago are forgotten first."""
    await _check_is_dataset(repository)
    lease = None if dry_run else Lease(repository.folder, COLLECTOR)
    try:
        if lease:
            await lease.take()
            others = await lease.others()
            if running := sum(other.is_alive for other in others):
                return GcResult(running=running)
            for other in others:
                await repository.folder.delete(f"{LEASES}/{other.name}")
        with closing(TempDatabase()) as db, tempdb_errors():
            return await _collect(repository, lease, db, meter, keep_days)
    finally:
        if lease:
            with trio.move_on_after(_RELEASING_SECONDS, shield=True):
                await lease.release()


async def _check_is_dataset(repository: Repository) -> None:
    """A first build that was killed leaves volumes and a lease, but no catalogue."""
    _, stored = await repository.stored_catalogue(fresh=True)
    if stored is Condition.ABSENT:
        if await repack.objects_in(repository.folder, MANIFESTS):
            raise Damaged(
                f"{repository.name}: it has manifests but no catalogue, so nothing tells which of "
                "them are needed"
            )
        if not await repository.folder.child(LEASES).exists():
            raise NotFound(f"{repository.name}: no versioned dataset is there")


async def _collect(
    repository: Repository, lease: Lease | None, db: TempDatabase, meter: Meter, keep_days: float
) -> GcResult:
    folder, result = repository.folder, GcResult()
    cutoff = timestamp(max(0, time.time() - keep_days * 86400))

    async def forget(catalogue: Catalogue) -> Catalogue:
        removed = [each for each in catalogue.versions if each.removed]
        old = {each.name for each in removed if not keep_days or str(each.removed) <= cutoff}
        result.forgotten = [each.name for each in removed if each.name in old]
        result.recoverable = [each.name for each in removed if each.name not in old]
        catalogue.versions = [each for each in catalogue.versions if each.name not in old]
        catalogue.collections += 1
        return catalogue

    if lease:
        catalogue = await repository.change(forget)
    else:
        catalogue = await forget((await repository.stored_catalogue(fresh=True))[0])
    versions = await gather(lambda each: repository.load(each, catalogue), catalogue.versions)
    meter.begin("Reading the tables", sum(each.manifest.rows for each in versions), "rows")
    await repack.mark_live(versions, db, meter.advance)
    needed = {manifest_name(each.id) for each in catalogue.versions}
    found = await repack.objects_in(folder, MANIFESTS)
    if lease:
        needed |= await _renew_index(repository, lease, db, catalogue.index)
        found |= await repack.objects_in(folder, INDEX)
    for name in TABLE, VALUES:
        inventory = await Inventory.take(folder, name, db)
        kept, grown = await _compact(inventory, lease, meter)
        needed |= kept
        found |= inventory.sizes
        result.freed_bytes -= grown
    garbage = {name: size for name, size in found.items() if name not in needed}
    result.deleted_objects = len(garbage)
    result.freed_bytes = max(0, result.freed_bytes + sum(garbage.values()))

    async def delete(name: str) -> None:
        assert lease
        lease.check()
        await folder.delete(name)
        meter.advance(1)

    if lease:
        meter.begin("Deleting", len(garbage), "objects")
        await for_each(delete, list(garbage), 16)
    return result


async def _renew_index(
    repository: Repository, lease: Lease, db: TempDatabase, old: Ref | None
) -> set[str]:
    """Rewrites the index to hold only live values, and returns the names of its volumes."""
    folder = repository.folder
    writer = VolumeWriter(folder, INDEX)
    try:
        root = await db.indexed(BTree(folder, INDEX, old), writer, only=True)
    except Damaged:  # The index only repeats what the tables say, so it can be rebuilt.
        root = await db.indexed(BTree(folder, INDEX, None), writer, only=True)

    async def replace(catalogue: Catalogue) -> None:
        lease.check()
        catalogue.index = root

    await repository.change(replace)
    return {volume_name(INDEX, ref.volume) async for ref, _ in BTree(folder, INDEX, root).walk()}


async def _compact(inventory: Inventory, lease: Lease | None, meter: Meter) -> tuple[set[str], int]:
    """Rewrites wasteful bags. Returns the objects that must stay, and the bytes that it added.

    Nothing is deleted, and without a `lease` nothing is written.
    """
    db, folder = inventory.db, inventory.folder
    volumes = await _locate(inventory)
    query = f"""SELECT bag, sum(size), count(*) FROM
        (SELECT DISTINCT bag, at, size FROM placed_{inventory.subdir}) GROUP BY bag"""
    used: dict[bytes, int] = {}
    kept, grown = set(), 0
    for bag, size, count in db.execute(query).fetchall():
        waste = inventory.bag_size(bag) - size - count * (END_BYTES + _EXTENT_BYTES)
        if waste > _WASTE * inventory.bag_size(bag):
            used[bag] = size
            grown += size + count * END_BYTES
        else:
            kept.add(inventory.bag_name(bag))
    if used and lease:
        meter.begin("Packing", sum(used.values()), "bytes")
    report = meter.advance if lease else None
    await for_each(lambda bag: _move(inventory, bag, report), list(used), VOLUMES_AT_ONCE)

    async def remap(volume: bytes) -> None:
        nonlocal grown
        kept.add(name := map_name(inventory.subdir, volume))
        query = f"SELECT offset, size, bag, at FROM placed_{inventory.subdir} WHERE volume = ?"
        new = VolumeMap(map(Extent._make, db.execute(query, (volume,))))
        old, stored = await read_map(folder, name)
        if new.extents != old.extents:
            grown += len(data := new.dump()) - inventory.sizes.get(name, 0)
            if lease:
                lease.check()
                await folder.write(name, data, replaces=stored)

    await for_each(remap, [v for v in volumes if v in used or not inventory.bag_size(v)], 16)
    return kept, grown


async def _locate(inventory: Inventory) -> list[bytes]:
    """Records in the database which bag holds each live range, and returns the live volumes."""
    table = f"placed_{inventory.subdir}"
    inventory.db.execute(f"CREATE TABLE {table} (volume, offset, size, bag, at, digest)")

    async def locate(volume: bytes) -> None:
        found, rows = await inventory.map_of(volume), []
        for offset, size, digest in inventory.live_ranges(volume):
            if (place := found.extent_of(offset, size)) is None:
                name = inventory.folder.locate(inventory.bag_name(volume))
                raise Damaged(
                    f"{name}: what a version needs at byte {offset} is missing, so gc deletes "
                    "nothing; copy that version here again, or remove it with --force"
                )
            rows.append((volume, *place, digest))
        inventory.db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?)", rows)

    await for_each(locate, volumes := inventory.live_volumes(), 16)
    inventory.db.execute(f"CREATE INDEX {table}_by_volume ON {table} (volume)")
    inventory.db.execute(f"CREATE INDEX {table}_by_bag ON {table} (bag, at)")
    return volumes


async def _move(inventory: Inventory, bag: bytes, report: Callable[[int], object] | None) -> None:
    """Copies a bag's live ranges to a new bag. Without `report`, it only plans that."""
    table, new = f"placed_{inventory.subdir}", os.urandom(ID_BYTES)
    query = f"SELECT DISTINCT at, size, digest FROM {table} WHERE bag = ? ORDER BY at"
    records = list(map(LiveRange._make, inventory.db.execute(query, (bag,))))
    if report:
        source = StoredVolume(inventory.folder, inventory.subdir, bag)
        await repack.write_bag(source, records, inventory, new, report)
    moves = [(new, each.at, bag, each.offset) for each in repack.packed(records, new)]
    inventory.db.executemany(f"UPDATE {table} SET bag = ?, at = ? WHERE bag = ? AND at = ?", moves)
