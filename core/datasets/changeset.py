"""The uncommitted edits that are to become a version.

They are kept apart from the table until the commit, which applies them to whatever is the latest
version then. So when two writers work at once, neither loses a row.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge, brief
from arrayfs.core.datasets import cells, documents
from arrayfs.core.datasets.btree import BTree, Rewriter
from arrayfs.core.datasets.cells import BlobRef, Cells, LinkRef, Pending, pack_key, unpack_key
from arrayfs.core.datasets.documents import Catalogue, Manifest, VersionEntry, manifest_name
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.transaction import DatasetTransaction
from arrayfs.core.datasets.values import checked_key
from arrayfs.core.datasets.volumes import TABLE, VALUES, digest_of
from arrayfs.core.stores.backend import Condition

SET, UPDATE, DELETE = range(3)
Edit: TypeAlias = tuple[int, bytes]
"""One of those actions, and a packed row."""
Mode: TypeAlias = Literal["overwrite", "patch", "append"]
"""Whether the edits replace the previous version's rows, are merged into them, or only add rows."""

_SCALARS = frozenset(cells.SCALAR_TYPES)
_FLAT = _SCALARS | {BlobRef}
_SHAPES = 4096
_INSERT = "INSERT INTO edits (key, action, row, appended) VALUES (?, ?, ?, ?)"
_UPSERT = f"""{_INSERT} ON CONFLICT (key) DO UPDATE SET
    row = CASE WHEN excluded.action = {UPDATE} AND action != {DELETE}
        THEN updated(row, excluded.row) ELSE excluded.row END,
    action = CASE WHEN excluded.action = {UPDATE} AND action != {UPDATE}
        THEN {SET} ELSE excluded.action END,
    appended = appended AND excluded.action != {DELETE}"""
_REPORTED_ROWS = 256


def updated(old: bytes, new: bytes) -> bytes:
    """The columns of both rows; where both have one, that of `new`."""
    before, after = cells.unpack_row(old), cells.unpack_row(new)
    if before.keys() <= after.keys():
        return new
    return cells.pack(dict(sorted((before | after).items())))


def applied(old: bytes | None, edit: Edit | None) -> bytes | None:
    if edit is None or edit[0] == DELETE:
        return None
    return updated(old, edit[1]) if edit[0] == UPDATE and old is not None else edit[1]


class _Merger:
    def __init__(self, parent: Manifest, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._next = Manifest(stored_bytes=parent.stored_bytes, linked_bytes=parent.linked_bytes)
        self._counts = Counter(
            {(name, kind): n for name, kinds in parent.columns.items() for kind, n in kinds.items()}
        )
        self._shapes: dict[tuple[tuple[str, ...], tuple[type, ...]], int] = {}
        """Rows of nothing but small values are counted whole, which is several times as fast."""

    def merge(self, old: bytes | None, edit: Edit | None) -> bytes | None:
        new = applied(None if self._overwrite else old, edit)
        if new == old:
            return old
        if new is not None and len(new) > limits.ROW_BYTES:
            limit = limits.human_size(limits.ROW_BYTES)
            raise TooLarge(
                f"the small values and references of a row are over the limit of {limit}"
            )
        before = None if old is None else cells.unpack_row(old)
        after = None if new is None else cells.unpack_row(new)
        if before is None:
            self._next.added_rows += 1
        elif after is None:
            self._next.removed_rows += 1
        elif cells.are_same(before, after):
            return old
        else:
            self._next.changed_rows += 1
        if before is not None:
            self._count(before, -1)
        if after is not None:
            self._count(after, 1)
        return new

    def manifest(self) -> Manifest:
        self._count_shapes()
        for (name, kind), count in sorted((+self._counts).items()):
            self._next.columns.setdefault(name, {})[kind] = count
        if len(self._next.columns) > limits.COLUMNS:
            raise TooLarge(f"there are more columns than the limit of {limits.COLUMNS:,}")
        return self._next

    def _count(self, row: Cells, step: int) -> None:
        kinds = tuple(map(type, row.values()))
        if _SCALARS.issuperset(kinds):
            shape = tuple(row), kinds
            self._shapes[shape] = self._shapes.get(shape, 0) + step
            if len(self._shapes) > _SHAPES:
                self._count_shapes()
            return
        if _FLAT.issuperset(kinds):
            for name, cell in row.items():
                self._counts[name, cells.SCALAR_TYPES.get(type(cell)) or cell.type] += step
                if type(cell) is BlobRef:
                    self._next.stored_bytes += step * cell.size
            return
        names = set()
        for name, cell, is_sequence in cells.flatten(row):
            if name in names:
                raise BadRequest(f"a row has two values that would both be called {brief(name)}")
            names.add(name)
            if is_sequence:
                types = set(map(cells.type_of, cell))
                kind = f"{types.pop() if len(types) == 1 else 'mixed'}[]"
            else:
                kind = "[]" if cell == [] else cells.type_of(cell)
            self._counts[name, kind] += step
            for item in cell if is_sequence else (cell,):
                if type(item) is BlobRef:
                    self._next.stored_bytes += step * item.size
                elif type(item) is LinkRef:
                    self._next.linked_bytes += step * item.size

    def _count_shapes(self) -> None:
        for (names, kinds), count in self._shapes.items():
            for name, kind in zip(names, kinds, strict=True):
                self._counts[name, cells.SCALAR_TYPES[kind]] += count
        self._shapes.clear()


class Change(NamedTuple):
    key: bytes
    action: int
    row: bytes | Cells
    appended: bool = False
    """Whether the row was appended, so that the commit may move it to the next free number."""


@dataclass(frozen=True)
class Commit:
    message: str = ""
    tags: Sequence[str] = ()
    force: bool = False
    """Whether a tag that is in use is moved."""
    mode: Mode = "overwrite"
    info: dict[str, Any] | None = None
    """None keeps the info of the previous version."""
    report: Callable[[int], object] | None = None
    """Is called now and then with the number of edits applied since the last call."""


async def next_number(table: BTree) -> int:
    """One more than the largest integer key, and no less than 0."""
    if not (count := await table.rank(cells.TEXT_KEYS)):
        return 0
    ((key, _),) = await table.at([count - 1])
    return max(0, int(unpack_key(key)) + 1)


class Changeset(DatasetTransaction):
    def __init__(self, repository: Repository, *, unique: bool = False) -> None:
        """If keys must be `unique`, a second edit of one is a mistake."""
        super().__init__(repository)
        self._statement = _INSERT if unique else _UPSERT
        self._packer = cells.packer()
        self._has_appended = False
        self._attempted: list[tuple[str, Manifest]] = []
        """The manifests made from these edits. A failed commit may have published one."""
        self.db.create_function("updated", 2, updated)
        self.db.execute(
            "CREATE TABLE edits (key PRIMARY KEY, action, appended, existed, row) WITHOUT ROWID"
        )

    async def add(
        self, changes: Sequence[Change], pending: Sequence[Pending], places: Sequence[str]
    ) -> None:
        """`places` say where in a source each change came from, if they are `unique`."""
        if pending:
            await self.store(pending)
            pack = self._packer.pack
            changes = [c if type(c.row) is bytes else c._replace(row=pack(c.row)) for c in changes]
        self._has_appended = self._has_appended or any(change.appended for change in changes)
        self._attempted.clear()
        before = self.db.total_changes
        try:
            self.db.executemany(self._statement, changes)
        except sqlite3.IntegrityError:
            key = unpack_key(changes[at := self.db.total_changes - before].key)
            message = f"an earlier row has the key {brief(key)} too, and a key names one row"
            raise BadRequest(f"{places[at]}: {message}" if places[at] else message) from None

    def edits(self, start: bytes, stop: bytes, most: int) -> list[tuple[bytes, Edit]]:
        """The first `most` edits whose keys lie from `start` up to `stop`."""
        query = "SELECT key, action, row FROM edits WHERE key >= ? AND key < ? ORDER BY key LIMIT ?"
        found = self.db.execute(query, (start, stop, most))
        return [(key, (action, row)) for key, action, row in found]

    async def length(self, base: BTree) -> int:
        """The number of rows after applying the edits to `base`, which must never change."""
        query = "SELECT key FROM edits WHERE existed IS NULL AND key > ? ORDER BY key LIMIT 4096"
        keys = [b""]
        while keys := [key for (key,) in self.db.execute(query, keys[-1:])]:
            found = await base.find(keys)
            marks = [(key in found, key) for key in keys]
            self.db.executemany("UPDATE edits SET existed = ? WHERE key = ?", marks)
        query = f"SELECT total((action != {DELETE}) - existed) FROM edits"
        return base.length + int(self.db.execute(query).fetchone()[0])

    async def commit(self, commit: Commit) -> Version:
        await self.begin()
        await self.writers[VALUES].seal()
        made: dict[str | None, tuple[str, Manifest]] = {}

        async def edit(catalogue: Catalogue) -> Version:
            for identity, manifest in self._attempted:
                if entry := catalogue.with_id(identity):  # An earlier attempt succeeded.
                    return Version(self.folder, entry, manifest, entry is catalogue.latest)
            if not commit.force:
                self.repository.check_tags_free(catalogue, commit.tags)
            parent = catalogue.latest
            if (parent_id := parent.id if parent else None) not in made:
                made[parent_id] = await self._make(catalogue, parent, commit)
                self._attempted.append(made[parent_id])
            identity, manifest = made[parent_id]
            entry = catalogue.add(identity)
            for tag in commit.tags:
                catalogue.put_tag(tag, entry)
            return Version(self.folder, entry, manifest, True)

        return await self.publish(edit)

    async def _make(
        self, catalogue: Catalogue, parent: VersionEntry | None, commit: Commit
    ) -> tuple[str, Manifest]:
        base = (await self.repository.load(parent, catalogue)).manifest if parent else Manifest()
        overwrite = commit.mode == "overwrite"
        table, merger = BTree(self.folder, TABLE, base.table), _Merger(base, overwrite)
        if commit.mode == "append":
            await self._check_keys_free(table)
        if self._has_appended:
            self._renumber(0 if overwrite else await next_number(table))
        edits, writer = self._all_edits(commit.report), self.writers[TABLE]
        root = await Rewriter(table, edits, merger.merge, writer, overwrite).run()
        manifest = merger.manifest()
        manifest.table, manifest.parent = root, parent.id if parent else None
        manifest.created, manifest.message = documents.timestamp(), commit.message
        manifest.info = base.info if commit.info is None else commit.info
        manifest.new_bytes = self.writers[VALUES].size
        await self.writers[VALUES].finish()
        identity = digest_of(data := manifest.dump()).hex()
        await self.folder.write(manifest_name(identity), data, replaces=Condition.ANY)
        return identity, manifest

    async def _check_keys_free(self, table: BTree) -> None:
        query = "SELECT key FROM edits WHERE NOT appended AND key > ? ORDER BY key LIMIT 4096"
        keys = [b""]
        while keys := [key for (key,) in self.db.execute(query, keys[-1:])]:
            if taken := await table.find(keys):
                raise BadRequest(
                    f"{self.repository.name}: it has a row with the key "
                    f"{brief(unpack_key(min(taken)))} already, and --append changes no row; "
                    "give --patch to merge them, or other keys with --key"
                )

    def _all_edits(self, report: Callable[[int], object] | None) -> Iterator[tuple[bytes, Edit]]:
        found = self.db.execute("SELECT key, action, row FROM edits ORDER BY key")
        while part := found.fetchmany(_REPORTED_ROWS):
            for key, action, row in part:
                yield key, (action, row)
            if report:
                report(len(part))

    def _renumber(self, free: int) -> None:
        """Move the appended rows up, if another writer has taken their numbers."""
        (first,) = self.db.execute("SELECT min(key) FROM edits WHERE appended").fetchone()
        if first is None or first >= pack_key(checked_key(free)):
            return
        query = "SELECT max(key) FROM edits WHERE key < ? AND NOT appended"
        if last := self.db.execute(query, (cells.TEXT_KEYS,)).fetchone()[0]:
            free = max(free, int(unpack_key(last)) + 1)
        self.db.execute("CREATE TABLE moved AS SELECT row FROM edits WHERE appended ORDER BY key")
        self.db.execute("DELETE FROM edits WHERE appended")
        moved = enumerate(self.db.execute("SELECT row FROM moved ORDER BY rowid"), free)
        changes = (Change(pack_key(checked_key(key)), SET, row, True) for key, (row,) in moved)
        self.db.executemany(_INSERT, changes)
        self.db.execute("DROP TABLE moved")
