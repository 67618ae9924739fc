"""Copying a version to another dataset. It keeps its id, so its volumes go as they are."""

import hashlib
import tempfile
from contextlib import aclosing
from dataclasses import dataclass

import trio

from arrayfs.core.bucket.folder import Folder
from arrayfs.core.cache.buffers import Bytes
from arrayfs.core.datasets.documents import Catalogue, Listed, manifest_name
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.scratch import scratch_errors
from arrayfs.core.datasets.session import Session
from arrayfs.core.datasets.survey import survey
from arrayfs.core.datasets.volumes import TABLE, VALUES, VOLUME_BYTES, open_volume
from arrayfs.core.errors import Damaged, StoreFailed
from arrayfs.core.files.file import File
from arrayfs.core.limits import MiB
from arrayfs.core.stores.backend import Condition
from arrayfs.core.stores.uploads import FileUpload, Upload, as_upload
from arrayfs.core.tasks import for_each, gather

_VOLUMES_AT_ONCE = 4
_PART_BYTES = 8 * MiB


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

    check_tags(await session.begin())
    meter.begin("Reading the table", version.manifest.rows, "rows")
    needed = sorted(await survey([version], session.scratch, meter.advance))
    session.scratch.db.execute("CREATE INDEX by_volume ON content (volume, offset)")
    volumes = await gather(lambda name: open_volume(version.folder, name), needed)
    present = await _sizes(there, VALUES) | await _sizes(there, TABLE)
    files = {name: volume.file for name, volume in zip(needed, volumes, strict=True)}
    missing = [name for name, file in files.items() if present.get(name) != file.size]
    size = sum(files[name].size for name in missing)
    meter.begin("Copying", size, "bytes")
    await for_each(lambda name: _send(name, files[name], session, meter), missing, _VOLUMES_AT_ONCE)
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
    return Copied(copied, len(missing), size, len(needed) - len(missing))


async def _sizes(folder: Folder, shelf: str) -> dict[str, int]:
    async with aclosing(folder.fresh().child(shelf).entries()) as entries:
        return {f"{shelf}/{each.name}": each.info.size async for each in entries if each.info}


async def _send(name: str, file: File, session: Session, meter: Meter) -> None:
    async def fetch(offset: int) -> Bytes:
        part = await file.read_planned(offset, _PART_BYTES, keep=False)
        meter.advance(len(part) // 2)
        return part

    async def send(body: Upload) -> None:
        if name.startswith(VALUES):
            query = "SELECT offset, size, digest FROM content WHERE volume = ?"
            volume = bytes.fromhex(name.removeprefix(f"{VALUES}/").removesuffix(".bag"))
            values = session.scratch.db.execute(query, (volume,)).fetchall()
            await trio.to_thread.run_sync(_check, file.name, body, values)
        await session.folder.write(name, body, replaces=Condition.ANY)
        meter.advance(file.size - file.size // 2)

    offsets = range(0, file.size, _PART_BYTES)
    if file.size <= 2 * VOLUME_BYTES:
        await send(as_upload(await gather(fetch, offsets)))
        return
    try:
        with tempfile.TemporaryFile() as spool:
            for at in range(0, len(offsets), _VOLUMES_AT_ONCE):
                parts = await gather(fetch, offsets[at : at + _VOLUMES_AT_ONCE])
                await trio.to_thread.run_sync(spool.writelines, parts)
            spool.flush()
            await send(FileUpload(spool.fileno()))
    except OSError as error:
        raise StoreFailed(f"cannot hold {file.name} in TMPDIR: {error.strerror}") from error


def _check(name: str, body: Upload, values: list[tuple[int, int, bytes]]) -> None:
    """Damage must not spread."""
    for offset, size, expected in values:
        digest = hashlib.sha256()
        for piece in body.pieces(range(body.size)[offset : offset + size]):
            digest.update(piece)
        if digest.digest() != expected:
            raise Damaged(f"{name}: the value at byte {offset} does not match its checksum")
