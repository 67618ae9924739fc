"""Files of rows: telling their formats apart, and giving the rows their types and keys."""

import math
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from decimal import Decimal
from typing import Any

from arrayfs.core.api.datasets.sources.arrow import arrow_rows
from arrayfs.core.api.datasets.sources.delimited import delimited_rows
from arrayfs.core.api.datasets.sources.features import Features
from arrayfs.core.api.datasets.sources.files import SourceFile, suffix_of
from arrayfs.core.api.datasets.sources.headers import MISSING
from arrayfs.core.api.datasets.sources.json_rows import DECODER, json_rows
from arrayfs.core.api.datasets.sources.source import ReadState, brief_list
from arrayfs.core.api.datasets.sources.text import DECOMPRESSORS, read_text
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.datasets.values import KeyedRow, Row, checked_key

_FORMATS = {"csv": "csv", "tsv": "tsv", "tab": "tsv", "json": "json", "jsonl": "jsonl"}
_FORMATS |= {"ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= {"arrow": "arrow", "feather": "arrow"}
_BOOLEANS = dict.fromkeys(["true", "yes", "y", "t", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "n", "f", "0"], False)
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:([.,' ’\xa0\u202f])[0-9]{3})(?:\1[0-9]{3})*")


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
            return "json" if next(pieces, "").lstrip()[:1] in ("[", "{") else "csv"
    except Damaged as error:
        raise Damaged(f"no record dataset, Parquet, JSON or CSV file: {error}") from error


def table_rows(
    file: SourceFile, format: str, state: ReadState, features: Any = None
) -> Generator[dict[str, Any]]:
    if format in ("parquet", "arrow"):
        rows, features = arrow_rows(file, state, features), None
    elif format in ("csv", "tsv"):
        rows = delimited_rows(file, state, "\t" if format == "tsv" else ",")
    else:
        rows = json_rows(file, state, as_lines=format == "jsonl")
    cells, declared = _CellConverter(state), Features(features, file, state)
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


class _CellConverter:
    """Converts the rows of one file, which must keep to one decimal mark."""

    def __init__(self, state: ReadState) -> None:
        self._state = state
        self._decimal = state.options.decimal
        self._has_points = False
        converters: dict[str, Callable[[str], Any]] = {
            "int": self._int,
            "float": self._float,
            "bool": _boolean,
            "json": DECODER.decode,
        }
        self._columns = [
            (name, kind, converters.get(kind)) for name, kind in state.options.types.items()
        ]

    def convert(self, row: dict[str, Any]) -> None:
        for name, kind, convert in self._columns:
            value: Any = row.get(name)
            try:
                if type(value) in (int, float) and kind != "json":  # From JSON or Parquet.
                    row[name] = _FROM_NUMBER[kind](value)
                elif convert and isinstance(value, str):
                    text = value.strip()
                    row[name] = None if text.lower() in MISSING else convert(text)
            except (ValueError, OverflowError, RecursionError) as error:
                raise Damaged(
                    f"{self._state.place}: {brief(value, 40)} in the column {brief(name)} "
                    f"is no {kind}{f': {error}' if error.args else ''}"
                ) from None

    def _int(self, text: str) -> int:
        if not self._decimal and text.count(".") == 1 and _GROUPED.fullmatch(text):
            raise ValueError("its point may mark decimals or thousands; say which with --decimal")
        return _whole(Decimal(self._plain(text)))

    def _float(self, text: str) -> float:
        if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
            return float(text)
        if math.isinf(number := float(self._plain(text))):
            raise ValueError("it is too large")
        return number

    def _plain(self, text: str) -> str:
        """The number without thousands separators, and with a point as its decimal mark."""
        text = text.replace("−", "-")
        if self._decimal != "," and _PLAIN.fullmatch(text):
            if not self._decimal and "." in text and not _GROUPED.fullmatch(text):
                self._decimal = "."
            self._has_points |= "." in text
            return text
        mark = self._decimal or self._infer_mark(text)
        whole, point, fraction = text.partition(mark)
        if grouped := _GROUPED.fullmatch(whole):
            whole = whole.replace(grouped[1], "")
        if "." in whole + fraction or not _PLAIN.fullmatch(
            plain := whole + "." * len(point) + fraction
        ):
            is_marked = "," in text or "." in text
            raise ValueError(*[f"the decimal mark here is {mark!r}; see --decimal"] * is_marked)
        return plain

    def _infer_mark(self, text: str) -> str:
        marks = re.findall("[.,]", text)
        if not marks or not re.fullmatch(r"[-+0-9.,eE' ’\xa0\u202f]+", text):
            return "."
        if marks == [","] and _GROUPED.fullmatch(text):
            raise ValueError("its comma may mark decimals or thousands; say which with --decimal")
        is_grouping = len(marks) > 1 and len(set(marks)) == 1
        self._decimal = ".,".replace(marks[-1], "") if is_grouping else marks[-1]
        if self._decimal == "," and self._has_points:
            raise ValueError("numbers above were read with a decimal point; see --decimal")
        return self._decimal


def _whole(number: Decimal) -> int:
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("it is not whole")
    return int(number)


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("write true or false")
    return _BOOLEANS[text.lower()]


_FROM_NUMBER: dict[str, Callable[[Any], Any]] = {
    "text": repr,
    "int": lambda number: _whole(Decimal(number)),
    "float": float,
    "bool": lambda number: _boolean(repr(number)),
}
