"""Copying a version to another dataset, with nothing that only other versions need."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from arrayfs.core.base.errors import Changed, Damaged, Uncertain
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets.cells import ID_BYTES
from arrayfs.core.datasets.documents import Catalogue, Listed, manifest_name
from arrayfs.core.datasets.maps import Extent, VolumeMap, map_name, read_map
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.scratch import Scratch, indexed_places, scratch_errors
from arrayfs.core.datasets.session import Session
from arrayfs.core.datasets.shelves import (
    END_BYTES,
    VOLUMES_AT_ONCE,
    Needed,
    Shelf,
    packed,
    place_in,
    write_bag,
)
from arrayfs.core.datasets.survey import needed_in, needed_volumes, survey
from arrayfs.core.datasets.tree import Tree
from arrayfs.core.datasets.volumes import INDEX, TABLE, VALUES, StoredVolume, volume_name
from arrayfs.core.io.folder import Folder
from arrayfs.core.stores.backend import Condition

_ATTEMPTS = 100


@dataclass
class Copied:
    version: Version
    """As the destination has it."""
    sent_volumes: int
    sent_bytes: int
    present_volumes: int


async def copy(
    version: Version, destination: Repository, meter: Meter, *, force: bool = False
) -> Copied:
    """With `force`, the version's tags are taken from others that have them there."""
    session = Session(destination)
    try:
        with scratch_errors():
            return await _copy(version, session, meter, force)
    finally:
        await session.close()


async def _copy(version: Version, session: Session, meter: Meter, force: bool) -> Copied:
    identity, there = version.listed.id, session.folder

    def check_tags(catalogue: Catalogue) -> None:
        with session.repository.named():
            for tag in () if force else version.listed.tags:
                catalogue.check_free(tag, identity)

    check_tags(start := await session.begin())
    meter.begin("Reading the table", version.manifest.rows, "rows")
    await survey([version], session.scratch, meter.advance)
    sender = _Sender(version.folder, session.scratch, Tree(there, INDEX, start.index), meter)
    shelves = [await Shelf.listed(there, name) for name in (VALUES, TABLE)]
    volumes = [(s, volume) for s in shelves for volume in needed_volumes(session.scratch, s.name)]
    (size,) = session.scratch.db.execute("SELECT total(size) FROM needed").fetchone()
    meter.begin("Copying", int(size), "bytes")
    await for_each(lambda each: sender.send(*each), volumes, VOLUMES_AT_ONCE)
    manifest = await Repository(version.folder).manifest_bytes(version.listed)
    if not await there.fresh().has(manifest_name(identity)):
        await there.write(manifest_name(identity), manifest, replaces=Condition.ANY)

    async def edit(catalogue: Catalogue) -> tuple[Listed, bool]:
        check_tags(catalogue)
        listed = catalogue.with_id(identity) or catalogue.add(identity)
        listed.removed = None
        for tag in version.listed.tags:
            catalogue.put_tag(tag, listed)
        return listed, listed is catalogue.latest

    listed, is_latest = await session.publish(edit)
    copied = Version(there, listed, version.manifest, is_latest)
    return Copied(copied, sender.volumes, sender.size, len(volumes) - sender.volumes)


class _Sender:
    def __init__(self, source: Folder, scratch: Scratch, index: Tree, meter: Meter) -> None:
        self.volumes = 0
        self.size = 0
        self._source = source
        self._scratch = scratch
        self._index = index
        self._meter = meter

    async def send(self, shelf: Shelf, volume: bytes) -> None:
        """What the destination lacks of a volume. All of one goes under its own name."""
        needed, there = needed_in(self._scratch, shelf.name, volume), await shelf.map_of(volume)
        missing = [each for each in needed if not place_in(there, each.offset, each.size)]
        extents = []
        if is_cut_short := bool(missing and shelf.bag_size(volume)):
            missing = needed
        elif shelf.name == VALUES:
            extents = await self._held_otherwise(shelf, missing)
            held = {each.offset for each in extents}
            missing = [each for each in missing if each.offset not in held]
        size = sum(each.size for each in missing)
        self._meter.advance(sum(each.size for each in needed) - size)
        if missing:
            source = StoredVolume(self._source, shelf.name, volume)
            whole, size = await source.whole(), size + END_BYTES * len(missing)
            is_whole = whole is not None and whole.size == size
            bag = volume if is_whole else os.urandom(ID_BYTES)
            name = volume_name(shelf.name, bag)
            if is_cut_short and not is_whole:
                name = shelf.folder.locate(volume_name(shelf.name, volume))
                raise Damaged(f"{name}: it is cut short; delete it, and copy its versions again")
            await write_bag(source, missing, shelf.folder, name, self._meter.advance)
            self.volumes += 1
            self.size += size
            extents += [] if is_whole else packed(missing, bag)
        if extents:
            await _add_to_map(shelf, volume, extents)

    async def _held_otherwise(self, shelf: Shelf, values: Sequence[Needed]) -> list[Extent]:
        """Those that the destination has under other volumes, as after a build of its own."""
        places = await indexed_places([each.digest for each in values], self._index)
        maps = {volume: await shelf.map_of(volume) for volume in {v for v, _ in places.values()}}
        extents = []
        for each in values:
            if each.digest in places:
                volume, offset = places[each.digest]
                if place := place_in(maps[volume], offset, each.size):
                    extents.append(place._replace(offset=each.offset))
        return extents


async def _add_to_map(shelf: Shelf, volume: bytes, extents: Sequence[Extent]) -> None:
    """Another copy may be adding to it too. Where both have a range, either will do."""
    name, new = map_name(shelf.name, volume), VolumeMap(extents)
    for _ in range(_ATTEMPTS):
        old, stored = await read_map(shelf.folder.fresh(), name)
        try:
            await shelf.folder.write(name, old.overlaid(new).dump(), replaces=stored)
        except (Changed, Uncertain):
            continue
        return
    raise Changed(f"{shelf.folder.locate(name)}: other writers came first {_ATTEMPTS} times")
