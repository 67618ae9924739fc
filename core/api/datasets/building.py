"""A new version from the rows of a source. It blocks, as sources do."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable
from contextlib import closing

from arrayfs.core.api.blocking import Runtime
from arrayfs.core.api.datasets.editor import Editor
from arrayfs.core.base.errors import ArrayfsError, BadRequest, brief
from arrayfs.core.datasets.draft import Commit
from arrayfs.core.datasets.merging import UPDATE
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.datasets.repository import Repository, Version
from arrayfs.core.datasets.values import KeyedRow

log = logging.getLogger(__name__)

_REPORTED_ROWS = 16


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
    """`place` says where in the source the latest row came from. A failure publishes nothing."""
    with closing(Editor(runtime, repository, unique=True)) as editor:
        editor.check(commit.tags, commit.force)
        meter.begin("Reading", total, "rows")
        numbers, count = itertools.count(), 0
        for count, (given, row) in enumerate(rows, 1):
            key = next(numbers) if given is None else given
            try:
                editor.put(key, row, UPDATE, place=place())
            except ArrayfsError as error:
                if editor.has_failed:  # It is about some earlier row, or none.
                    raise
                where = place() or f"the row {brief(key)}"
                raise type(error)(f"{where}: {error}") from error
            if not count % _REPORTED_ROWS:
                meter.advance(_REPORTED_ROWS)
        if not count:
            raise BadRequest("the source has no rows, so no version was made")
        meter.begin("Writing the table", count, "rows")
        version = editor.commit(dataclasses.replace(commit, report=meter.advance))
    if next(numbers) and version.manifest.changed_rows and not commit.overwrite:
        log.warning(
            "the source's rows have no keys, so they were merged into the rows numbered from 0; "
            "to add rows instead, give them keys, as with --key"
        )
    return version
