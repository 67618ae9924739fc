"""The part of `gc` that moves what is needed out of bags that also hold much that is not."""

import os
from collections.abc import Callable

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.leases import Lease
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.scratch import Scratch
from arrayfs.core.datasets.shelves import (
    END_BYTES,
    VOLUMES_AT_ONCE,
    Needed,
    Shelf,
    packed,
    place_in,
    write_bag,
)
from arrayfs.core.datasets.survey import needed_in, needed_volumes
from arrayfs.core.datasets.volumes import StoredVolume, volume_name

_WASTE = 0.1  # Less of a bag is not worth writing it again for.
_EXTENT_BYTES = 36


async def thin(
    shelf: Shelf, scratch: Scratch, lease: Lease | None, meter: Meter
) -> tuple[set[str], int]:
    """The objects of a surveyed shelf that must stay, and by how many bytes it grew.

    Nothing is deleted, and without a `lease` nothing is written.
    """
    db, folder = scratch.db, shelf.folder
    volumes = await _locate(shelf, scratch)
    query = f"""SELECT bag, sum(size), count(*) FROM
        (SELECT DISTINCT bag, at, size FROM placed_{shelf.name}) GROUP BY bag"""
    used: dict[bytes, int] = {}
    kept, grown = set(), 0
    for bag, size, count in db.execute(query).fetchall():
        waste = shelf.bag_size(bag) - size - count * (END_BYTES + _EXTENT_BYTES)
        if waste > _WASTE * shelf.bag_size(bag):
            used[bag] = size
            grown += size + count * END_BYTES
        else:
            kept.add(volume_name(shelf.name, bag))
    if used and lease:
        meter.begin("Packing", sum(used.values()), "bytes")
    report = meter.advance if lease else None
    await for_each(lambda bag: _move(shelf, scratch, bag, report), list(used), VOLUMES_AT_ONCE)

    async def remap(volume: bytes) -> None:
        nonlocal grown
        kept.add(name := map_name(shelf.name, volume))
        query = f"SELECT offset, size, bag, at FROM placed_{shelf.name} WHERE volume = ?"
        new = VolumeMap(map(Extent._make, db.execute(query, (volume,))))
        old, stored = await read_map(folder, name)
        if new.extents != old.extents:
            grown += len(data := new.dump()) - shelf.sizes.get(name, 0)
            if lease:
                lease.check()
                await folder.write(name, data, replaces=stored)

    await for_each(remap, [v for v in volumes if v in used or not shelf.bag_size(v)], 16)
    return kept, grown


async def _locate(shelf: Shelf, scratch: Scratch) -> list[bytes]:
    """Note the bag of each record, and give the volumes that are needed."""
    table = f"placed_{shelf.name}"
    scratch.db.execute(f"CREATE TABLE {table} (volume, offset, size, bag, at, digest)")

    async def locate(volume: bytes) -> None:
        found, rows = await shelf.map_of(volume), []
        for offset, size, digest in needed_in(scratch, shelf.name, volume):
            if (place := place_in(found, offset, size)) is None:
                name = shelf.folder.locate(volume_name(shelf.name, volume))
                raise Damaged(
                    f"{name}: what a version needs at byte {offset} is missing, so gc deletes "
                    "nothing; copy that version here again, or remove it with --force"
                )
            rows.append((volume, *place, digest))
        scratch.db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?)", rows)

    await for_each(locate, volumes := needed_volumes(scratch, shelf.name), 16)
    scratch.db.execute(f"CREATE INDEX {table}_by_volume ON {table} (volume)")
    scratch.db.execute(f"CREATE INDEX {table}_by_bag ON {table} (bag, at)")
    return volumes


async def _move(
    shelf: Shelf, scratch: Scratch, bag: bytes, report: Callable[[int], object] | None
) -> None:
    """Without `report`, only on paper."""
    table, new = f"placed_{shelf.name}", os.urandom(ID_BYTES)
    query = f"SELECT DISTINCT at, size, digest FROM {table} WHERE bag = ? ORDER BY at"
    records = list(map(Needed._make, scratch.db.execute(query, (bag,))))
    if report:
        source = StoredVolume(shelf.folder, shelf.name, bag)
        await write_bag(source, records, shelf.folder, volume_name(shelf.name, new), report)
    moves = [(new, each.at, bag, each.offset) for each in packed(records, new)]
    scratch.db.executemany(f"UPDATE {table} SET bag = ?, at = ? WHERE bag = ? AND at = ?", moves)
