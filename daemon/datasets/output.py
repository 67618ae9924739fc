"""What `arrayfs dataset ...` prints for people. Whatever a dataset holds is only ever text."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from arrayfs.core.base.limits import human_size
from arrayfs.core.datasets import cells
from arrayfs.core.datasets.cells import MASK, BlobRef, LinkRef, SmallArray
from arrayfs.core.datasets.documents import SHORT_ID
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.model.records.values import jsonable
from arrayfs.daemon.terminal import printable, table

_CELL_CHARACTERS = 48


def say(line: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def moment(timestamp: str) -> str:
    return f"{timestamp[:19].replace('T', ' ')} UTC"


def title(summary: Mapping[str, Any]) -> str:
    names = ", ".join([summary["id"][:SHORT_ID], *summary["tags"]])
    return f"{summary['dataset']}@{summary['version']} ({names})"


def changes(summary: Mapping[str, Any]) -> str:
    kinds = ("added", "changed", "removed")
    return ", ".join(f"{summary[f'{kind}_rows']:,} {kind}" for kind in kinds)


def summary_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    yield title(summary)
    new = human_size(summary["new_bytes"])
    yield from table(
        [
            ("rows", f"{summary['rows']:,} ({changes(summary)})"),
            ("stored", f"{human_size(summary['stored_bytes'])} ({new} new)"),
            ("linked", human_size(summary["linked_bytes"])),
        ]
    )


def info_lines(facts: Mapping[str, Any]) -> Iterator[str]:
    yield title(facts)
    rows = [
        ("id", facts["id"]),
        ("created", moment(facts["created"])),
        ("message", facts["message"]),
        ("rows", f"{facts['rows']:,}"),
        ("info", json.dumps(facts["info"], ensure_ascii=False) if facts["info"] else ""),
    ]
    yield from table(row for row in rows if row[1])
    yield ""
    yield from table([("column", "type"), *facts["columns"].items()])


def history_lines(summaries: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [("version", "id", "created", "rows", "new", "tags", "message")]
    rows += [
        (
            each["version"] + " (removed)" * bool(each["removed"]),
            each["id"][:SHORT_ID],
            moment(each["created"]),
            f"{each['rows']:,}",
            human_size(each["new_bytes"]),
            ",".join(each["tags"]),
            each["message"],
        )
        for each in summaries
    ]
    return table(rows)


def list_lines(datasets: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [("dataset", "versions", "latest", "rows", "created")]
    for each in datasets:
        removed = f" (+{each['removed']:,} removed)" if each["removed"] else ""
        start = each["name"], f"{each['versions']:,}{removed}"
        if latest := each["latest"]:
            rows.append(
                (*start, latest["version"], f"{latest['rows']:,}", moment(latest["created"]))
            )
        else:
            rows.append((*start, "cannot be read" if "error" in each else "", "", ""))
    return table(rows)


def head_lines(rows: Sequence[tuple[object, Mapping[str, Any]]]) -> Iterator[str]:
    names = sorted({name for _, row in rows for name in row})
    lines = [[key, *(_brief(row[n]) if n in row else "" for n in names)] for key, row in rows]
    return table([["key", *names], *lines])


def _brief(cell: Any) -> str:
    if isinstance(cell, BlobRef | LinkRef):
        kind = cell.type + " mask" * (cell.role == MASK) + " link" * isinstance(cell, LinkRef)
        return f"<{kind}, {human_size(cell.size)}>"
    if isinstance(cell, bytes):
        return f"<bytes, {human_size(len(cell))}>"
    if isinstance(cell, SmallArray):
        return f"<array, {human_size(len(cell.data))}>"
    text = cell
    if not isinstance(cell, str):
        text = json.dumps(jsonable(cells.describe(cell)), ensure_ascii=False)
    return str(text) if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 3]}..."


@contextmanager
def meter() -> Iterator[Meter]:
    """A progress bar, on a terminal only."""
    if not sys.stderr.isatty():
        yield Meter()
        return
    from arrayfs.daemon.datasets.bar import Bar

    bar = Bar()
    with bar.progress:
        yield bar
