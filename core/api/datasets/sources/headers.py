"""Telling a table's header from a first row of data, by comparing it with the rows below."""

import re
from collections.abc import Sequence

_KINDS = {
    "number": r"[-+−$€£]?[.,]?[0-9][0-9.,:/ -]*(?:e[-+]?[0-9]+)? ?[%€]?",
    "boolean": "true|false|yes|no",
    "url": r"[a-z0-9]+://\S+",
    "email": r"[^\s@]+@[^\s@]+",
    "hash": "(?=.*[0-9])[0-9a-f-]{8,}",
    "json": r"[\[{].*[\]}]",
    "sentence": r"(?:\S+\s+){4,}\S*[^\s?:)]",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{form})" for kind, form in _KINDS.items()), re.IGNORECASE)
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)
_YEAR = re.compile("(19|20)[0-9]{2}")
_COMPARED_CHARACTERS = 200

MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
"""How a cell without a value is written, in lower case."""


def cell_like_data(first: Sequence[str], below: Sequence[Sequence[str]]) -> str | None:
    """A cell of the row `first` that is like those below it, unless the row is clearly a header."""
    # Joined files repeat their header, the later ones perhaps with a byte order mark.
    names = [cell.strip() for cell in first]
    rows = [[cell.strip().lstrip("\ufeff") for cell in row] for row in below]
    rows = [row for row in rows if row != names]
    if _is_numbered_by_pandas(names, rows):
        return None
    alike, years = [], []
    for at, name in enumerate(names):
        if name.lower() in MISSING:
            continue
        cells = [row[at] for row in rows if at < len(row) and row[at].lower() not in MISSING]
        kind, kinds = _kind(name), list(map(_kind, cells))
        is_word = kind is None and name.lower() not in ("nan", "inf", "-inf") and name[0].isalpha()
        if is_word and len(kinds) > 1 and set(kinds) == {"number"}:
            return None
        if _YEAR.fullmatch(name) and cells and not any(map(_YEAR.fullmatch, cells)):
            years.append(name)
        if kind == "number" or name in cells or (kind and 2 * kinds.count(kind) >= len(kinds) > 0):
            alike.append(name)
    has_a_column_per_year = len(set(years)) > 1 and years == alike
    return alike[0] if alike and not has_a_column_per_year else None


def _is_numbered_by_pandas(names: list[str], rows: list[list[str]]) -> bool:
    """pandas numbers unnamed columns and rows from 0, and leaves the corner empty."""
    numbers = list(map(str, range(max(len(names), len(rows)))))
    index = [row[0] for row in rows if row]
    return names == ["", *numbers[: len(names) - 1]] and index == numbers[: len(rows) or 1]


def _kind(cell: str) -> str | None:
    """What cells of one column have in common; None for plain words, which could be a name."""
    if found := _KIND.fullmatch(cell[:_COMPARED_CHARACTERS].rstrip()):
        return found.lastgroup
    if suffix := _SUFFIX.search(cell[-_COMPARED_CHARACTERS:]):
        return suffix[0].lower()
    pattern, count = re.subn("[0-9]+", "0", cell)
    return pattern if count else None
