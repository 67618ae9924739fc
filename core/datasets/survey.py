"""Which volumes some versions need, and what lies in them."""

from collections.abc import Callable, Iterable

import trio

from arrayfs.core.datasets import cells
from arrayfs.core.datasets.cells import Stored
from arrayfs.core.datasets.repository import Version
from arrayfs.core.datasets.scratch import Scratch
from arrayfs.core.datasets.tree import Ref
from arrayfs.core.datasets.volumes import TABLE, VALUES, volume_name
from arrayfs.core.errors import naming


async def survey(
    versions: Iterable[Version], scratch: Scratch, report: Callable[[int], object]
) -> set[str]:
    """`scratch` is told every value, and `report` how many more rows have been dealt with."""
    scratch.db.execute("CREATE TABLE visited (digest, volume, PRIMARY KEY (digest, volume))")
    pages: set[bytes] = set()
    values: set[bytes] = set()

    def is_visited(ref: Ref) -> bool:
        pages.add(ref.volume)
        statement = "INSERT OR IGNORE INTO visited VALUES (?, ?)"
        if visited := not scratch.db.execute(statement, (ref.digest, ref.volume)).rowcount:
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
            values.update(cell.volume for cell in stored)
            scratch.remember((cell.digest, cell.volume, cell.offset, cell.size) for cell in stored)
            report(ref.entries)
    return {volume_name(TABLE, each) for each in pages} | {volume_name(VALUES, v) for v in values}
