"""`gc`: deleting the objects that no version needs, live or recoverable."""

import time
from contextlib import closing
from dataclasses import dataclass, field

import trio

from arrayfs.core.base.errors import Damaged, NotFound
from arrayfs.core.base.tasks import for_each, gather
from arrayfs.core.datasets.documents import MANIFESTS, Catalogue, manifest_name, timestamp
from arrayfs.core.datasets.leases import COLLECTOR, LEASES, Lease
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.datasets.scratch import Scratch, scratch_errors
from arrayfs.core.datasets.shelves import Shelf, objects_in
from arrayfs.core.datasets.survey import survey
from arrayfs.core.datasets.thinning import thin
from arrayfs.core.datasets.tree import Ref, Tree
from arrayfs.core.datasets.volumes import INDEX, TABLE, VALUES, VolumeWriter, volume_name
from arrayfs.core.stores.backend import Condition

KEEP_DAYS = 7
_RELEASING_SECONDS = 20


@dataclass
class Collected:
    deleted_objects: int = 0
    freed_bytes: int = 0
    forgotten: list[str] = field(default_factory=list)
    """The removed versions that can no longer be recovered."""
    recoverable: list[str] = field(default_factory=list)
    running: int = 0
    """Builds, copies and other runs of gc. If there are any, nothing was done."""


async def collect(
    repository: Repository, meter: Meter, *, keep_days: float = KEEP_DAYS, dry_run: bool = False
) -> Collected:
    """Versions that were removed more than `keep_days` ago are forgotten first."""
    await _check_is_dataset(repository)
    lease = None if dry_run else Lease(repository.folder, COLLECTOR)
    try:
        if lease:
            await lease.take()
            others = await lease.others()
            if running := sum(other.is_alive for other in others):
                return Collected(running=running)
            for other in others:
                await repository.folder.delete(f"{LEASES}/{other.name}")
        with closing(Scratch()) as scratch, scratch_errors():
            return await _collect(repository, lease, scratch, meter, keep_days)
    finally:
        if lease:
            with trio.move_on_after(_RELEASING_SECONDS, shield=True):
                await lease.release()


async def _check_is_dataset(repository: Repository) -> None:
    """A first build that was killed leaves volumes and a lease, but no catalogue."""
    _, stored = await repository.stored_catalogue(fresh=True)
    if stored is Condition.ABSENT:
        if await objects_in(repository.folder, MANIFESTS):
            raise Damaged(
                f"{repository.name}: it has manifests but no catalogue, so nothing tells which of "
                "them are needed"
            )
        if not await repository.folder.child(LEASES).exists():
            raise NotFound(f"{repository.name}: no versioned dataset is there")


async def _collect(
    repository: Repository, lease: Lease | None, scratch: Scratch, meter: Meter, keep_days: float
) -> Collected:
    folder, result = repository.folder, Collected()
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
    await survey(versions, scratch, meter.advance)
    needed = {manifest_name(each.id) for each in catalogue.versions}
    found = await objects_in(folder, MANIFESTS)
    if lease:
        needed |= await _renew_index(repository, lease, scratch, catalogue.index)
        found |= await objects_in(folder, INDEX)
    for name in TABLE, VALUES:
        shelf = await Shelf.listed(folder, name)
        kept, grown = await thin(shelf, scratch, lease, meter)
        needed |= kept
        found |= shelf.sizes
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
    repository: Repository, lease: Lease, scratch: Scratch, old: Ref | None
) -> set[str]:
    """Make it hold just the values that stay, and give the volumes that it needs."""
    folder = repository.folder
    writer = VolumeWriter(folder, INDEX)
    try:
        root = await scratch.indexed(Tree(folder, INDEX, old), writer, only=True)
    except Damaged:  # The tables say all that it did.
        root = await scratch.indexed(Tree(folder, INDEX, None), writer, only=True)

    async def replace(catalogue: Catalogue) -> None:
        lease.check()
        catalogue.index = root

    await repository.change(replace)
    return {volume_name(INDEX, ref.volume) async for ref, _ in Tree(folder, INDEX, root).walk()}
