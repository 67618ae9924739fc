"""Cells of text as numbers and the like, for the columns that `--type` names."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from arrayfs.core.api.datasets.sources.json_rows import DECODER
from arrayfs.core.api.datasets.sources.source import ReadState
from arrayfs.core.base.errors import Damaged, brief

_BOOLEANS = dict.fromkeys(["true", "yes", "y", "t", "1"], True)
_BOOLEANS |= dict.fromkeys(["false", "no", "n", "f", "0"], False)
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:([.,' ’\xa0\u202f])[0-9]{3})(?:\1[0-9]{3})*")


class CellConverter:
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
                    row[name] = None if text.lower() in _MISSING else convert(text)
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
