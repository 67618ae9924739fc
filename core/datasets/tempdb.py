"""A temporary SQLite file for the state of a build, a copy or `gc`, which may not fit in memory."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import msgpack

from arrayfs.core.base.errors import Damaged, StoreFailed
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.btree import BTree, Ref, Rewriter
from arrayfs.core.datasets.volumes import Place, VolumeWriter

_CACHE_KIB = 32 * 1024
_VARIABLES = 900


class TempDatabase(sqlite3.Connection):
    """Use it on the engine's thread. Its file has no name, so a kill leaves nothing behind."""

    def __init__(self) -> None:
        super().__init__("", isolation_level=None, check_same_thread=False)
        self.executescript(f"""
            PRAGMA temp_store = FILE;
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -{_CACHE_KIB};
            CREATE TABLE content (digest PRIMARY KEY, volume, offset, size) WITHOUT ROWID;
            BEGIN;
        """)

    def remember(self, values: Iterable[tuple[bytes, bytes, int, int]]) -> None:
        """Records where values lie. Each is a digest, a volume, an offset and a size."""
        self.executemany("INSERT OR IGNORE INTO content VALUES (?, ?, ?, ?)", values)

    async def places(self, digests: Sequence[bytes], index: BTree) -> dict[bytes, Place]:
        """The volume and offset of those values that are remembered, or in `index`."""
        found: dict[bytes, Place] = {}
        query = "SELECT digest, volume, offset FROM content WHERE digest IN ({})"
        for start in range(0, len(digests), _VARIABLES):
            part = digests[start : start + _VARIABLES]
            rows = self.execute(query.format(",".join("?" * len(part))), part)
            found |= {digest: (volume, offset) for digest, volume, offset in rows}
        return found | await indexed_places([d for d in digests if d not in found], index)

    async def indexed(self, index: BTree, writer: VolumeWriter, *, only: bool) -> Ref | None:
        """Rewrites `index` with the remembered values added, or with `only` those."""
        pack = msgpack.Packer().pack
        found = self.execute("SELECT digest, volume, offset FROM content ORDER BY digest")
        edits = ((digest, bytes(pack((volume, offset)))) for digest, volume, offset in found)

        def merge(old: bytes | None, new: bytes | None) -> bytes | None:
            return new if only else old or new

        return await Rewriter(index, edits, merge, writer, everywhere=only).run()


async def indexed_places(digests: Sequence[bytes], index: BTree) -> dict[bytes, Place]:
    found = {}
    for digest, packed in (await index.find(digests)).items():
        match cells.unpack(packed):
            case [bytes(volume), int(offset)] if len(volume) == cells.ID_BYTES and offset >= 0:
                found[digest] = volume, offset
            case _:
                raise Damaged(f"{index.folder.locate(index.subdir)}: an entry is malformed")
    return found


@contextmanager
def tempdb_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StoreFailed(
            f"cannot use a temporary file: {error}; TMPDIR says in which folder it lies"
        ) from error
