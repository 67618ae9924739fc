"""Editing and building versions, for callers that block. Rows go to the engine in batches."""

import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TypeVar

import trio

from arrayfs.core.api.blocking import Runtime
from arrayfs.core.api.datasets.row_encoder import RowEncoder
from arrayfs.core.base.errors import ArrayfsError, BadRequest, brief
from arrayfs.core.base.limits import MiB
from arrayfs.core.datasets.cells import Pending, pack_key
from arrayfs.core.datasets.changeset import DELETE, UPDATE, Change, Changeset, Commit
from arrayfs.core.datasets.documents import check_tag
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.tempdb import tempdb_errors
from arrayfs.core.datasets.transaction import check_destination, pin_links
from arrayfs.core.datasets.values import Key, KeyedRow, Link, Row, checked_key

log = logging.getLogger(__name__)
T = TypeVar("T")

_BATCH_ROWS = 2048
_BATCH_BYTES = 8 * MiB
_REPORTED_ROWS = 16


class Editor:
    """Edits a changeset from one thread at a time. Always `close` it.

    A row that is refused is left out, and no harm is done. After any other failure, some rows may
    be lost, so nothing can be committed.
    """

    def __init__(self, runtime: Runtime, repository: Repository, *, unique: bool = False) -> None:
        self.runtime = runtime
        self.changeset = Changeset(repository, unique=unique)
        self._encoder = RowEncoder()
        self._changes: list[Change] = []
        self._pending: list[Pending] = []
        self._places: list[str] = []
        self._size = 0
        self._sending: Future[None] | None = None
        self._lock = trio.Lock()  # Cancelled work may still be running when the next starts.
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def check(self, tags: Iterable[str], force: bool) -> None:
        """Raise now for what would stop the commit."""
        repository = self.changeset.repository
        catalogue = self.runtime.run(lambda: check_destination(repository))
        with repository.named():
            for tag in tags:
                check_tag(tag)
                if not force:
                    catalogue.check_free(tag)

    def put(
        self,
        key: Key,
        row: Row,
        action: int,
        *,
        appended: bool = False,
        alone: bool = False,
        place: str = "",
    ) -> None:
        """Queues a row. Its remote links are checked now if it comes `alone`, else in a batch."""
        packed = pack_key(checked_key(key))
        encoded, pending = self._encoder.encode(row)
        if alone and any(isinstance(value.source, Link) for value in pending):
            self.runtime.run(lambda: pin_links(self.changeset.folder, pending))
        self._changes.append(Change(packed, action, encoded, appended))
        self._places.append(place)
        self._size += len(encoded)
        if pending:
            self._pending += pending
            self._size += sum(len(v.source) for v in pending if isinstance(v.source, bytes))
            if any(isinstance(value.source, str) for value in pending):
                self.flush()  # The caller may be about to reuse that file.
        if len(self._changes) >= _BATCH_ROWS or self._size >= _BATCH_BYTES:
            # Small rows need the GIL in both threads, so waiting is quicker than overlapping.
            self.flush(wait=self._size < _BATCH_BYTES)

    def delete(self, key: Key) -> None:
        self._changes.append(Change(pack_key(checked_key(key)), DELETE, b""))
        if len(self._changes) >= _BATCH_ROWS:
            self.flush()

    def flush(self, *, wait: bool = True) -> None:
        if self._failure:
            raise BadRequest(
                f"these changes cannot be used, since an earlier step failed: {self._failure!r}"
            ) from self._failure
        try:
            self._wait()
            if self._changes:
                batch = self._changes, self._pending, self._places
                self._changes, self._pending, self._places, self._size = [], [], [], 0
                add = partial(self._locked, self.changeset.add, *batch)
                self._sending = self.runtime.submit(add)
            if wait:
                self._wait()
        except BaseException as error:
            self._failure = error
            raise

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Flushes the queued rows, then runs `work`, which may use the changeset."""
        self.flush()
        return self.runtime.run(partial(self._locked, work))

    def commit(self, commit: Commit) -> Version:
        for tag in commit.tags:
            check_tag(tag)
        return self.run(lambda: self.changeset.commit(commit))

    def close(self, *, wait: bool = True) -> None:
        if self._sending:
            self._sending.cancel()
        closed = self.runtime.submit(partial(self._locked, self.changeset.close))
        if wait:
            closed.result()

    async def _locked(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        async with self._lock:
            with tempdb_errors():
                return await work(*arguments)

    def _wait(self) -> None:
        if self._sending:
            self._sending.result()
            self._sending = None


def build(
    runtime: Runtime,
    repository: Repository,
    rows: Iterable[KeyedRow],
    commit: Commit,
    meter: Meter,
    *,
    total: int | None = None,
    place: Callable[[], str] = str,
) -> Version:
    """Commits `rows` as a version, or nothing on failure. `place` locates a row for messages."""
    with closing(Editor(runtime, repository, unique=True)) as editor:
        editor.check(commit.tags, commit.force)
        meter.begin("Reading", total, "rows")
        numbers, count = itertools.count(), 0
        for count, (given, row) in enumerate(rows, 1):
            key = next(numbers) if given is None else given
            appended = given is None and commit.mode == "append"
            try:
                editor.put(key, row, UPDATE, appended=appended, place=place())
            except ArrayfsError as error:
                if editor.has_failed:  # The error is not about this row.
                    raise
                where = place() or f"the row {brief(key)}"
                raise type(error)(f"{where}: {error}") from error
            if not count % _REPORTED_ROWS:
                meter.advance(_REPORTED_ROWS)
        if not count:
            raise BadRequest("the source has no rows, so no version was made")
        meter.begin("Writing the table", count, "rows")
        version = editor.commit(dataclasses.replace(commit, report=meter.advance))
    if next(numbers) and version.manifest.changed_rows and commit.mode == "patch":
        log.warning(
            "the source's rows have no keys, so they were merged into the rows numbered from 0; "
            "to add rows instead, give --append"
        )
    return version
