"""Files of rows: telling their formats apart, and giving the rows their types and keys."""

import unicodedata
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from arrayfs.core.api.datasets.sources.arrow import arrow_rows, count_parquet_rows
from arrayfs.core.api.datasets.sources.cells import CellConverter
from arrayfs.core.api.datasets.sources.delimited import delimited_rows
from arrayfs.core.api.datasets.sources.features import Features
from arrayfs.core.api.datasets.sources.files import SourceFile, suffix_of
from arrayfs.core.api.datasets.sources.json_rows import json_rows
from arrayfs.core.api.datasets.sources.source import ReadState, brief_list
from arrayfs.core.api.datasets.sources.text import DECOMPRESSORS, read_text
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.datasets.values import KeyedRow, Row, checked_key

_FORMATS = {"csv": "csv", "tsv": "tsv", "tab": "tsv", "json": "json", "jsonl": "jsonl"}
_FORMATS |= {"ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= {"arrow": "arrow", "feather": "arrow"}


def format_by_name(path: str) -> str | None:
    if suffix_of(path) in DECOMPRESSORS:
        path = path.rpartition(".")[0]
    return _FORMATS.get(suffix_of(path))


def sniff_format(file: SourceFile, state: ReadState) -> str:
    """The format according to the first bytes, for a file whose suffix is unknown."""
    with file.open() as stream:
        start = stream.read(6)
    if start.startswith((b"PAR1", b"ARROW1")):
        return "parquet" if start.startswith(b"PAR1") else "arrow"
    try:
        with closing(read_text(file, state.options.encoding, lambda _: None)) as pieces:
            return "json" if next(pieces).lstrip()[:1] in ("[", "{") else "csv"
    except Damaged as error:
        raise Damaged(f"no record dataset, Parquet, JSON or CSV file: {error}") from error


def count_rows(file: SourceFile, format: str) -> int | None:
    return count_parquet_rows(file) if format == "parquet" else None


def table_rows(
    file: SourceFile, format: str, state: ReadState, features: Any = None
) -> Generator[dict[str, Any]]:
    if format in ("parquet", "arrow"):
        rows, features = arrow_rows(file, state, features), None
    elif format in ("csv", "tsv"):
        rows = delimited_rows(file, state, "\t" if format == "tsv" else ",")
    else:
        rows = json_rows(file, state, as_lines=format == "jsonl")
    cells, declared = CellConverter(state), Features(features, file, state)
    with closing(rows):
        for row in rows:
            if not state.options.types.keys() <= state.columns.keys():
                state.columns |= dict.fromkeys(row)
            cells.convert(row)
            yield declared.apply(row)


def check_types(state: ReadState) -> None:
    """Call it after all tables are read, since one split may lack a column that another has."""
    if unseen := sorted(state.options.types.keys() - state.columns.keys()):
        there = brief_list(list(state.columns), 20) or "none"
        raise BadRequest(f"--type names {brief_list(unseen)}, but the columns read are {there}")


def keyed(rows: Iterable[KeyedRow], state: ReadState) -> Generator[KeyedRow]:
    """Keys the rows by the column that the options name, if they name one."""
    if (column := state.options.key) is None:
        yield from rows
    else:
        yield from ((_key_in(row, column, state), row) for _, row in rows)
    check_types(state)


def _key_in(row: Row, column: str, state: ReadState) -> int | str:
    if column not in row:
        raise BadRequest(
            f"{state.place}: no column {brief(column)} to take the key from; "
            f"it has {brief_list(list(row), 20)}"
        )
    if (value := row[column]) is None or (isinstance(value, str) and not value.strip()):
        raise Damaged(f"{state.place}: the key, {brief(column)}, is empty")
    try:
        return checked_key(unicodedata.normalize("NFC", value) if isinstance(value, str) else value)
    except BadRequest as error:
        raise Damaged(f"{state.place}: {error}") from None
