"""Which pages and values some versions need, by volume."""

from collections.abc import Callable, Iterable

import trio

from arrayfs.core.base.errors import naming
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.cells import Stored
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.scratch import Scratch
from arrayfs.core.datasets.shelves import Needed
from arrayfs.core.datasets.tree import Ref
from arrayfs.core.datasets.volumes import TABLE, VALUES, volume_name


async def survey(
    versions: Iterable[Version], scratch: Scratch, report: Callable[[int], object]
) -> None:
    """`scratch` is told every value, and `report` how many more rows have been dealt with."""
    scratch.db.execute("""CREATE TABLE needed (shelf, volume, offset, size, digest,
        PRIMARY KEY (shelf, volume, offset, size, digest)) WITHOUT ROWID""")
    note = "INSERT OR IGNORE INTO needed VALUES (?, ?, ?, ?, ?)"

    def is_visited(ref: Ref) -> bool:
        page = TABLE, ref.volume, ref.offset, ref.size, ref.digest
        if visited := not scratch.db.execute(note, page).rowcount:
            report(ref.entries)
        return visited

    for version in versions:
        async for ref, page in version.table.walk(is_visited):
            if ref.height:
                await trio.lowlevel.checkpoint()
                continue
            with naming(version.folder.locate(volume_name(TABLE, ref.volume))):
                files = cells.files_in(list(map(cells.unpack_row, page.items)), -1)
                stored = [cell for cell in files if isinstance(cell, Stored)]
            values = ((VALUES, c.volume, c.offset, c.size, c.digest) for c in stored if c.size)
            scratch.db.executemany(note, values)
            scratch.remember((cell.digest, cell.volume, cell.offset, cell.size) for cell in stored)
            report(ref.entries)


def needed_volumes(scratch: Scratch, shelf: str) -> list[bytes]:
    query = "SELECT DISTINCT volume FROM needed WHERE shelf = ?"
    return [volume for (volume,) in scratch.db.execute(query, (shelf,))]


def needed_in(scratch: Scratch, shelf: str, volume: bytes) -> list[Needed]:
    query = "SELECT offset, size, digest FROM needed WHERE shelf = ? AND volume = ? ORDER BY offset"
    return list(map(Needed._make, scratch.db.execute(query, (shelf, volume))))
