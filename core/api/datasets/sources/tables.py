"""Files of rows: telling their formats apart, and giving the rows their types and keys."""

import unicodedata
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from arrayfs.core.api.datasets.sources.arrow import arrow_rows, count_parquet_rows
from arrayfs.core.api.datasets.sources.cells import Cells
from arrayfs.core.api.datasets.sources.delimited import delimited_rows
from arrayfs.core.api.datasets.sources.features import Features
from arrayfs.core.api.datasets.sources.files import SourceFile, suffix_of
from arrayfs.core.api.datasets.sources.json_rows import json_rows
from arrayfs.core.api.datasets.sources.source import Reading, some
from arrayfs.core.api.datasets.sources.text import PACKED, read_text
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.datasets.values import KeyedRow, Row, checked_key

_FORMATS = {"csv": "csv", "tsv": "tsv", "tab": "tsv", "json": "json", "jsonl": "jsonl"}
_FORMATS |= {"ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= {"arrow": "arrow", "feather": "arrow"}


def format_named(path: str) -> str | None:
    if suffix_of(path) in PACKED:
        path = path.rpartition(".")[0]
    return _FORMATS.get(suffix_of(path))


def format_found(file: SourceFile, reading: Reading) -> str:
    """For a file whose name does not tell."""
    with file.open() as stream:
        start = stream.read(6)
    if start.startswith((b"PAR1", b"ARROW1")):
        return "parquet" if start.startswith(b"PAR1") else "arrow"
    try:
        with closing(read_text(file, reading.options.encoding, lambda _: None)) as pieces:
            return "json" if next(pieces).lstrip()[:1] in ("[", "{") else "csv"
    except Damaged as error:
        raise Damaged(f"no record dataset, Parquet, JSON or CSV file: {error}") from error


def count_rows(file: SourceFile, format: str) -> int | None:
    return count_parquet_rows(file) if format == "parquet" else None


def table_rows(
    file: SourceFile, format: str, reading: Reading, features: Any = None
) -> Generator[dict[str, Any]]:
    if format in ("parquet", "arrow"):
        rows, features = arrow_rows(file, reading, features), None
    elif format in ("csv", "tsv"):
        rows = delimited_rows(file, reading, "\t" if format == "tsv" else ",")
    else:
        rows = json_rows(file, reading, as_lines=format == "jsonl")
    cells, declared = Cells(reading), Features(features, file, reading)
    with closing(rows):
        for row in rows:
            if not reading.options.types.keys() <= reading.columns.keys():
                reading.columns |= dict.fromkeys(row)
            cells.convert(row)
            yield declared.apply(row)


def check_types(reading: Reading) -> None:
    """After all tables, since one split may lack a column that another has."""
    if unseen := sorted(reading.options.types.keys() - reading.columns.keys()):
        there = some(list(reading.columns), 20) or "none"
        raise BadRequest(f"--type names {some(unseen)}, but the columns read are {there}")


def keyed(rows: Iterable[KeyedRow], reading: Reading) -> Generator[KeyedRow]:
    """Keys the rows by the column that the options name, if they name one."""
    if (column := reading.options.key) is None:
        yield from rows
    else:
        yield from ((_key_in(row, column, reading), row) for _, row in rows)
    check_types(reading)


def _key_in(row: Row, column: str, reading: Reading) -> int | str:
    if column not in row:
        raise BadRequest(
            f"{reading.place}: no column {brief(column)} to take the key from; "
            f"it has {some(list(row), 20)}"
        )
    if (value := row[column]) is None or (isinstance(value, str) and not value.strip()):
        raise Damaged(f"{reading.place}: the key, {brief(column)}, is empty")
    try:
        return checked_key(unicodedata.normalize("NFC", value) if isinstance(value, str) else value)
    except BadRequest as error:
        raise Damaged(f"{reading.place}: {error}") from None
