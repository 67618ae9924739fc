"""From cells back to the values that were given, fetching what lies in volumes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import TooLarge
from arrayfs.core.base.tasks import for_each
from arrayfs.core.datasets.cells import MASK, BlobRef, Cells, LinkRef, SmallArray, files_in, unpack
from arrayfs.core.datasets.links import LinkedVolume
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.values import Key, Link, Media
from arrayfs.core.datasets.volumes import VALUES, CheckedVolume, StoredVolume, VolumeWriter
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.records.values import type_named
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import FOREGROUND

_READABLE_BYTES = 1 * limits.MiB


class VolumeSet:
    """Opens each volume once for a group of values, so that they can be fetched together."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._volumes: dict[Hashable, Any] = {}

    def place(self, cell: BlobRef | LinkRef, what: str) -> tuple[CheckedVolume, range]:
        if isinstance(cell, LinkRef):
            slot = cell.url, cell.pin if isinstance(cell.pin, str) else (cell.offset, cell.pin)
            if slot not in self._volumes:
                self._volumes[slot] = LinkedVolume(self._folder, cell)
            return self._volumes[slot], self._volumes[slot].add(cell)
        if not (volume := self._volumes.get(cell.volume)):
            volume = self._volumes[cell.volume] = StoredVolume(self._folder, VALUES, cell.volume)
        if cell.size:
            volume.expect(cell.span, cell.digest, f"{what} does not match its checksum")
        return volume, cell.span


def refs_in(rows: Iterable[Cells]) -> list[BlobRef]:
    return [cell for row in rows for cell in files_in(row) if isinstance(cell, BlobRef)]


def check_size(folder: Folder, size: int) -> None:
    if size > limits.VALUE_BYTES:
        raise TooLarge(
            f"{folder.locate()}: a value of {limits.human_size(size)} is over the limit of "
            f"{limits.human_size(limits.VALUE_BYTES)} for Python; read it as a file of a mount"
        )


async def fetch(
    folder: Folder, values: Sequence[BlobRef], writer: VolumeWriter | None
) -> dict[bytes, Bytes]:
    """The bytes of `values` by digest. Some may still be in the buffer of `writer`."""
    found: dict[bytes, Bytes] = {}
    volumes = VolumeSet(folder)
    wanted: dict[CheckedVolume, dict[bytes, range]] = defaultdict(dict)
    for cell in values:
        check_size(folder, cell.size)
        if writer and (in_memory := await writer.read_buffered(cell.volume, cell.span)) is not None:
            found[cell.digest] = in_memory
        else:
            volume, span = volumes.place(cell, f"the value at byte {cell.offset}")
            wanted[volume][cell.digest] = span

    async def read(volume: CheckedVolume) -> None:
        parts = await volume.read_ranges(list(wanted[volume].values()), FOREGROUND)
        found.update(zip(wanted[volume], parts, strict=True))

    await for_each(read, list(wanted), 64)
    return found


def restore(cell: Any, fetched: dict[bytes, Bytes]) -> Any:
    """The value that a cell stands for. A link stays one, so that the row can be written back."""
    if type(cell) is dict:
        return {name: restore(item, fetched) for name, item in cell.items()}
    if type(cell) is list:
        return [restore(item, fetched) for item in cell]
    if type(cell) is SmallArray:
        return type_named("array").decode(cell.data).copy()
    if type(cell) is LinkRef:
        link = Link(cell.url, cell.offset, cell.size)
        object.__setattr__(link, "_pin", cell.pin)
        return Media(link, cell.type, mask=cell.role == MASK) if cell.role else link
    if type(cell) is not BlobRef:
        return cell
    data = fetched[cell.digest]
    if cell.role:
        return Media(bytes(data), cell.type, mask=cell.role == MASK)
    if cell.type == "msgpack":
        return unpack(data)
    value = type_named(cell.type).decode(data)
    return value.copy() if cell.type == "array" else value


async def readable_rows(version: Version, count: int) -> list[tuple[Key, Cells]]:
    """The first rows with their long text and nested values, but without their media."""

    def is_readable(cell: Any) -> bool:
        is_plain = isinstance(cell, BlobRef) and not cell.role and cell.size <= _READABLE_BYTES
        return is_plain and cell.type in ("utf8", "msgpack")

    rows = await version.rows(range(min(count, version.manifest.rows)))
    wanted = [cell for _, row in rows for cell in row.values() if is_readable(cell)]
    fetched = await fetch(version.folder, wanted, None)
    for _, row in rows:
        row |= {name: restore(cell, fetched) for name, cell in row.items() if is_readable(cell)}
    return rows
