"""`VersionedDataset`: a dataset in Python, as a dict of rows that can be committed."""

import copy
import json
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from arrayfs.core.api import blocking
from arrayfs.core.api.closing import Closing
from arrayfs.core.api.datasets.editor import Editor
from arrayfs.core.api.datasets.locations import Location
from arrayfs.core.base.errors import BadRequest, ReadOnly
from arrayfs.core.base.limits import MiB
from arrayfs.core.datasets import blobs, cells
from arrayfs.core.datasets.cells import PLAIN, Cells, LinkRef, pack_key, unpack_key
from arrayfs.core.datasets.changeset import SET, UPDATE, Commit, applied, next_number
from arrayfs.core.datasets.documents import LATEST, Manifest, VersionEntry
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.transaction import check_destination
from arrayfs.core.datasets.values import Key, Link, Media, Row, checked_key
from arrayfs.core.datasets.volumes import VALUES
from arrayfs.core.stores.sources import Access, link_roots

T = TypeVar("T")

_BATCH_ROWS = 256
_BATCH_BYTES = 16 * MiB


class VersionedDataset(Closing):
    """The rows of a versioned dataset by key, at a path or URL, which may end in `@VERSION`.

    It shows the version that it was opened at, with the changes made through it. `commit` turns
    those into the next version; without one, they are dropped. A dataset that is opened at a named
    version cannot be changed. With `create`, there need not be a dataset yet.

    For one thread at a time. Without uncommitted changes it can be pickled, or used after a fork.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        version: str | None = None,
        create: bool = False,
        anonymous: bool = False,
        endpoint: str | None = None,
        credentials: str | None = None,
        allow_links: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        access = Access(anonymous, endpoint, credentials, allow_links=link_roots(allow_links))
        self._location = Location.parse(location, access)
        if version and self._location.version not in (None, version):
            raise BadRequest(f"two versions are named: {self._location.version} and {version}")
        name = version or self._location.version or LATEST
        self._is_fixed = name != LATEST
        self._editor: Editor | None = None
        self._next: int | None = None
        runtime = blocking.runtime()
        self._opened = runtime, self._location.repository(runtime, to_write=create)
        repository = self._opened[1]
        if create and not runtime.run(lambda: check_destination(repository)).latest:
            self._show(Version(repository.folder, VersionEntry(-1, ""), Manifest()))
        else:
            self._show(runtime.run(lambda: repository.version(name)))

    @property
    def version(self) -> str | None:
        """Such as `v3`; None before the first commit."""
        return self._entry.name if self._entry.id else None

    @property
    def id(self) -> str | None:
        """The hash of the version's manifest, which is the same in every copy."""
        return self._entry.id or None

    @property
    def columns(self) -> dict[str, str]:
        """The type of each column of the version, as `info.json` gives it."""
        return {name: str(column) for name, column in self._base().columns.items()}

    def history(self) -> list[dict[str, Any]]:
        """What `arrayfs dataset history --json` gives: every version, the newest first."""
        folder = self._repository().folder
        versions = self._run(lambda: Repository(folder.fresh()).history()) if self.id else []
        return [version.summary() for version in versions]

    def __repr__(self) -> str:
        return f"<VersionedDataset {self._location.name} at {self.version or 'no version'}>"

    def __len__(self) -> int:
        table, editor = self._base().table, self._editing()
        return editor.run(lambda: editor.changeset.length(table)) if editor else table.length

    def __contains__(self, key: Key) -> bool:
        return self._find(key) is not None

    def __getitem__(self, key: Key) -> dict[str, Any]:
        if (row := self._find(key)) is None:
            raise KeyError(key)
        return self._loaded([row])[0]

    def get(self, key: Key, default: Any = None) -> Any:
        return default if (row := self._find(key)) is None else self._loaded([row])[0]

    def __iter__(self) -> Iterator[Key]:
        return self.keys()

    def keys(self, start: Key | None = None, stop: Key | None = None) -> Iterator[Key]:
        """In order: integers, then text. No value is fetched."""
        return (unpack_key(key) for batch in self._batches(start, stop) for key, _ in batch)

    def values(self) -> Iterator[dict[str, Any]]:
        return (row for _, row in self.items())

    def items(
        self, start: Key | None = None, stop: Key | None = None
    ) -> Iterator[tuple[Key, dict[str, Any]]]:
        """The rows from the key `start` on, and before `stop`."""
        for batch in self._batches(start, stop):
            keys, rows, size = [], [], 0
            for key, packed in batch:
                keys.append(unpack_key(key))
                rows.append(cells.unpack_row(packed))
                size += sum(cell.size for cell in blobs.refs_in(rows[-1:]))
                if size >= _BATCH_BYTES or key == batch[-1][0]:
                    yield from zip(keys, self._loaded(rows), strict=True)
                    keys, rows, size = [], [], 0

    def read(self, value: Media | Link) -> bytes:
        """The bytes of media or of a link that came out of this dataset."""
        data = value.data if isinstance(value, Media) else value
        if isinstance(data, bytes):
            return data
        if not isinstance(data, Link) or data._pin is None or data.size is None:
            raise BadRequest(f"{value} did not come out of a dataset")
        folder = self._repository().folder
        blobs.check_size(folder, data.size)
        cell = LinkRef("bytes", PLAIN, data.size, data.url, data.offset, data._pin)

        async def fetch() -> bytes:
            volume, span = blobs.VolumeSet(folder.fresh()).place(cell, "")
            return bytes(await volume.read(span.start, len(span)))

        return self._run(fetch)

    def __setitem__(self, key: Key, row: Row) -> None:
        self._put(key, row, SET)

    def update(self, key: Key, columns: Row) -> None:
        """Set those columns of a row and keep its others. A missing row is made."""
        self._put(key, columns, UPDATE)

    def append(self, row: Row) -> int:
        """Add a row under the next free number, and give that.

        If another writer commits that number first, the commit moves this row to a later one.
        """
        return self._append(row, alone=True)

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._append(row, alone=False)

    def __delitem__(self, key: Key) -> None:
        if key not in self:
            raise KeyError(key)
        self._edit().delete(key)

    def commit(self, message: str = "", *, tags: Iterable[str] = (), force: bool = False) -> str:
        """Apply the changes to the latest version, move to the new one, and give its name.

        With `force`, a tag that another version has is moved.
        """
        if not isinstance(message, str):
            raise BadRequest("the message must be text")
        try:
            info = json.loads(json.dumps(dict(self.info), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise BadRequest(f"info must be a dict that JSON can hold: {error}") from error
        names = [tags] if isinstance(tags, str) else list(tags)
        changed = None if info == self._manifest.info else info
        version = self._edit().commit(Commit(message, names, force, "patch", changed))
        self.close()
        self._show(version)
        return version.entry.name

    def close(self) -> None:
        """Drops the changes that were not committed. The dataset can still be used."""
        if editor := self._editing():
            self._cleanup.detach()
            self._editor = self._next = None
            editor.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._editor:
            raise BadRequest("a dataset with uncommitted changes cannot be pickled")
        return self.__dict__ | {"_opened": (None, None), "_cleanup": None}

    def _show(self, version: Version) -> None:
        self._entry, self._manifest, self._next = version.entry, version.manifest, None
        self.info: dict[str, Any] = copy.deepcopy(version.manifest.info)
        """Facts about the whole dataset. Change it, and the next commit stores it."""

    def _repository(self) -> Repository:
        if self._opened[0] is not (runtime := blocking.runtime()):
            self._opened = runtime, self._location.repository(runtime)
        return self._opened[1]

    def _base(self) -> Version:
        return Version(self._repository().folder, self._entry, self._manifest)

    def _editing(self) -> Editor | None:
        if self._editor and self._editor.runtime is not blocking.runtime():
            raise BadRequest("uncommitted changes stay with the process that made them")
        return self._editor

    def _edit(self) -> Editor:
        if self._is_fixed:
            raise ReadOnly(f"{self!r} was opened at that version, so it cannot be changed")
        if not (editor := self._editing()):
            runtime = blocking.runtime()
            repository = self._location.repository(runtime, to_write=True)
            editor = self._editor = Editor(runtime, repository)
            self._cleanup = weakref.finalize(self, _abandon, editor, os.getpid())
        return editor

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        return (self._editing() or blocking.runtime()).run(work)

    def _put(self, key: Key, row: Row, action: int) -> None:
        key = checked_key(key)
        self._edit().put(key, row, action, alone=True)
        if isinstance(key, int) and key >= self._next_number():
            self._next = key + 1

    def _append(self, row: Row, alone: bool) -> int:
        number = self._next_number()
        (self._editor or self._edit()).put(number, row, SET, appended=True, alone=alone)
        self._next = number + 1
        return number

    def _next_number(self) -> int:
        if self._next is None:
            table = self._base().table
            self._next = blocking.runtime().run(lambda: next_number(table))
        return self._next

    def _find(self, key: Key) -> Cells | None:
        packed, table, editor = pack_key(checked_key(key)), self._base().table, self._editing()

        async def find() -> bytes | None:
            row = (await table.find([packed])).get(packed)
            edits = editor.changeset.edits(packed, packed + b"\0", 1) if editor else []
            return applied(row, edits[0][1]) if edits else row

        return None if (row := self._run(find)) is None else cells.unpack_row(row)

    def _batches(self, start: Key | None, stop: Key | None) -> Iterator[list[tuple[bytes, bytes]]]:
        low = b"" if start is None else pack_key(checked_key(start))
        high = b"\xff" if stop is None else pack_key(checked_key(stop))
        appended, count = pack_key(self._next_number()), 4

        async def following() -> tuple[list[tuple[bytes, bytes]], bytes]:
            """The next rows from `low` on, and the key at which the following batch starts."""
            position = await table.rank(low)
            stored = await table.at(range(table.length)[position : position + count])
            end = min(high, stored[-1][0] + b"\0") if len(stored) == count else high
            edits = editor.changeset.edits(low, end, _BATCH_ROWS) if editor else []
            end = edits[-1][0] + b"\0" if len(edits) == _BATCH_ROWS else end
            rows: dict[bytes, bytes | None] = {key: row for key, row in stored if key < end}
            rows |= {key: applied(rows.get(key), edit) for key, edit in edits}
            return [(key, row) for key, row in sorted(rows.items()) if row is not None], end

        while low < high:
            table, editor = self._base().table, self._editing()
            batch, low = self._run(following)
            count = min(4 * count, _BATCH_ROWS)
            # Rows that the caller appends meanwhile must not prolong the loop for ever.
            yield [(key, row) for key, row in batch if not appended <= key < cells.TEXT_KEYS]
            if appended <= low < cells.TEXT_KEYS:
                low = cells.TEXT_KEYS

    def _loaded(self, rows: list[Cells]) -> list[dict[str, Any]]:
        fetched = {}
        if stored := blobs.refs_in(rows):
            folder, editor = self._repository().folder, self._editing()
            writer = editor.changeset.writers[VALUES] if editor else None
            fetched = self._run(lambda: blobs.fetch(folder, stored, writer))
        return [blobs.restore(row, fetched) for row in rows]


def _abandon(editor: Editor, pid: int) -> None:
    """Closes a dropped editor. Python may call this in any thread; only the main one waits."""
    if os.getpid() == pid:
        with suppress(RuntimeError):  # No thread can start at exit; gc clears what is left.
            editor.close(wait=threading.current_thread() is threading.main_thread())
