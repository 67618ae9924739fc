"""Rows from CSV and TSV. The delimiter and the header's line are inferred from the first lines."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from arrayfs.core.api.datasets.sources.files import SourceFile
from arrayfs.core.api.datasets.sources.headers import cell_like_data
from arrayfs.core.api.datasets.sources.source import Options, ReadState
from arrayfs.core.api.datasets.sources.text import read_text, split_lines
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, brief

_DELIMITERS = ",\t;|"
_SAMPLE_LINES = 200
_SAMPLE_BYTES = limits.MiB
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,:/-]*")
_TOTAL = re.compile("(grand )?totals?:?|sum:?", re.IGNORECASE)
_ELSEWHERE = "if the header is on another line, name it with --header-line"


class _Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """The number of cells, not counting empty ones at the end."""
        return max((at + 1 for at, cell in enumerate(self.cells) if cell.strip()), default=0)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: _Line
    below: list[_Line]
    titles: list[_Line]
    is_padded: bool
    """Whether spaces line the cells up, as in `a, b, c`, and so are not part of them."""

    @property
    def fit(self) -> float:
        """The share of rows that agree with the header; 0 if the delimiter does not split it."""
        least, most = self.header.width, len(self.header.cells)
        fitting = sum(least <= len(row.cells) and row.width <= most for row in self.below)
        return (most > 1) * (fitting / len(self.below) if self.below else 1)


def delimited_rows(file: SourceFile, state: ReadState, usual: str) -> Generator[dict[str, Any]]:
    """Every cell is text. `usual` is the delimiter that the file's name suggests."""
    # The default limit is too small for a document in a cell. Raising it affects the process.
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_ROW_BYTES))
    state.start_file(file.name)
    options = state.options
    with closing(read_text(file, options.encoding, state.warn)) as pieces:
        lines = split_lines(pieces, file.name)
        delimiter, skipped = options.delimiter, (options.header_line or 1) - 1
        sample = _take_sample(lines, skipped)
        if sample and (declared := _DECLARED.fullmatch(sample[0])):
            delimiter, skipped = delimiter or declared[1], max(1, skipped)
        sample[:skipped] = ["\n"] * len(sample[:skipped])
        layout = _choose_layout(sample, delimiter, usual, state)
        sample[: layout.header.number - 1] = ["\n"] * (layout.header.number - 1)
        yield from _rows(itertools.chain(sample, lines), layout, state)


def _take_sample(lines: Iterator[str], skipped: int) -> list[str]:
    sample, size = list(itertools.islice(lines, skipped)), 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_BYTES:
            break
    return sample


def _choose_layout(sample: list[str], given: str | None, usual: str, state: ReadState) -> _Layout:
    delimiters = given or dict.fromkeys(usual + _DELIMITERS)
    layouts = [found for each in delimiters if (found := _layout(sample, each, state.options))]
    if not layouts:
        raise Damaged(f"{state.file}: it is empty, so it has no header")
    best = layouts[0]
    is_one_column = all(len(row.cells) == 1 for row in (*best.titles, best.header, *best.below))
    if perfect := [each for each in layouts if each.fit == 1]:
        best = max(perfect, key=_rank)
        tied = [each.delimiter for each in perfect if _rank(each) == _rank(best)]
        if len(tied) > 1 and not usual == best.delimiter == "\t":
            raise Damaged(
                f"{state.file}, line {best.header.number}: either {tied[0]!r} or {tied[1]!r} "
                "could separate the columns; say which with --delimiter"
            )
    else:  # Take the likeliest layout, so that parsing reports the row that does not fit.
        plausible = [each for each in layouts if not (is_one_column and each.titles)]
        best = max(plausible or layouts, key=lambda each: (each.fit, len(each.header.cells) > 1))
    if state.options.header_line is None and state.options.header is False:
        _check_not_title(best, state)
    elif state.options.header_line is None:
        _check_header(best, given is None, state)
        if state.options.header is None:
            _check_not_data(best, state)
    for title in best.titles:
        text = brief(best.delimiter.join(title.cells[: title.width]), 40)
        state.warn(f"{state.file}, line {title.number}: left out {text}, above the header")
    return best


def _check_header(layout: _Layout, is_guessed: bool, state: ReadState) -> None:
    header, titles, below = layout.header, layout.titles, layout.below
    if titles:
        is_adjacent = header.number == titles[0].number + len(titles)
        are_lone = all(len(each.cells) == 1 and each.cells[0][0] != "#" for each in titles)
        if is_guessed and layout.is_padded and is_adjacent and are_lone:
            raise Damaged(
                f"{state.file}, line {header.number}: either this is the header, or the file is "
                f"one column of text with {layout.delimiter!r} in it; give --header-line "
                f"{header.number} for the first, or --delimiter tab for the second"
            )
        return
    is_apart = len(below) > 1 and header.number + 1 < below[0].number == below[1].number - 1
    if is_apart and not any(map(_NUMBER.fullmatch, below[0].cells)):
        state.warn(
            f"{state.file}, line {header.number}: taken for the header, although a blank row "
            f"sets it off like a title; {_ELSEWHERE}"
        )


def _check_not_title(layout: _Layout, state: ReadState) -> None:
    first = layout.header
    if first.width == 1 and any(row.width > min(2, len(first.cells)) for row in layout.below):
        raise Damaged(
            f"{state.file}, line {first.number}: {brief(first.cells[0], 40)} may be a title; "
            "name the line of the first row with --header-line"
        )


def _check_not_data(layout: _Layout, state: ReadState) -> None:
    if cell := cell_like_data(layout.header.cells, [row.cells for row in layout.below]):
        raise Damaged(
            f"{state.file}, line {layout.header.number}: {brief(cell, 40)} looks like data, not "
            "like the name of a column; give --no-header if the table has no header, or --header "
            "if this is it"
        )


def _rank(layout: _Layout) -> tuple[bool, int]:
    return not layout.titles, len(layout.header.cells)


def _layout(
    sample: list[str], delimiter: str, options: Options, padded: bool = False
) -> _Layout | None:
    reader = csv.reader(sample, **_dialect(delimiter, padded, options))
    rows, number = [], 1
    with suppress(csv.Error):
        for cells in reader:
            rows.append(_Line(number, cells))
            number = reader.line_num + 1
    if len(sample) >= _SAMPLE_LINES and len(rows) > 2:
        rows.pop()  # The sample may end in the middle of this row.
    if not (filled := [row for row in rows if row.filled]):
        return None
    is_first = options.header_line is not None or options.header is False
    at = 0 if is_first else _header_position(filled, rows)
    header, below = filled[at], filled[at + 1 :]
    pairs = [*itertools.pairwise(header.cells), *(row.cells[:2] for row in below[:1])]
    spaced = (len(pair) > 1 and " " in pair[0][-1:] + pair[1][:1] for pair in pairs)
    if not padded and below and all(spaced):  # A quote after a space then opens a cell too.
        return _layout(sample, delimiter, options, padded=True)
    return _Layout(delimiter, header, below, filled[:at], padded)


def _header_position(filled: list[_Line], rows: list[_Line]) -> int:
    """Titles are lone cells, or narrow rows set off by a blank one, above a full row of names."""
    counts = Counter(len(row.cells) for row in filled[len(filled) // 2 :])
    blanks = [row.number for row in rows if not row.filled]
    for at, row in enumerate(filled):
        widest = max(each.width for each in filled[at : at + 10])
        is_lone = row.width == 1 < widest
        is_comment = row.cells[0].startswith("#") and row.width < widest
        is_apart = row.width < widest and any(
            row.number < blank < after.number and after.filled >= widest - 1
            for after in filled[at + 1 : at + 6]
            for blank in blanks
            if all(each.width < after.width for each in filled[at:] if each.number < blank)
        )
        if not (is_lone or is_comment or is_apart):
            names = [cell.strip() for cell in row.cells[: row.width]]
            is_header = all(names[1:]) and not any(map(_NUMBER.fullmatch, names[:1]))
            is_table = counts.most_common(1)[0][0] >= row.width and at + 1 < len(filled)
            return at if is_header and is_table else 0
    return 0


def _dialect(delimiter: str, padded: bool, options: Options) -> dict[str, Any]:
    return {
        "delimiter": delimiter,
        "skipinitialspace": padded and delimiter != " ",
        "quoting": csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL,
    }


def _names(header: list[str], state: ReadState) -> list[str]:
    names = [unicodedata.normalize("NFC", name.strip().strip("\ufeff")) for name in header]
    while not names[-1]:
        names.pop()
    if not names[0] and "index" not in names:  # pandas and R leave their index unnamed.
        names[0] = "index"
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise Damaged(f"{state.place}: {count} columns are called {brief(name)}; {_ELSEWHERE}")
    return names


def _rows(lines: Iterable[str], layout: _Layout, state: ReadState) -> Iterator[dict[str, Any]]:
    padded = layout.is_padded
    reader = csv.reader(lines, strict=True, **_dialect(layout.delimiter, padded, state.options))
    header: list[str] = []
    names: list[str] = []
    unnamed: list[int] = []
    last: tuple[int, list[str]] | None = None
    following = 1
    while True:
        state.position = following
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "has text after its closing quote" if "after" in str(error) else "never ends"
            raise Damaged(
                f"{state.place}: a quoted cell {cause}; a quote within a cell is written "
                '"" and the cell is put in quotes, or give --no-quotes if quotes are only text'
            ) from error
        if cells is None:
            if last and len(names) > 1 and _TOTAL.fullmatch(first := last[1][0].strip()):
                state.warn(f"{state.file}, line {last[0]}: kept {first!r} as a row of data")
            return
        following = reader.line_num + 1
        if following > state.position + 1 and state.options.quotes is None:
            _check_not_rows(cells, layout.delimiter, state)
        if not "".join(cells).strip() and not (cells == [""] and len(names) == 1):
            continue
        if not names and state.options.header is False:
            names = [f"column_{at + 1}" for at in range(len(cells))]
        if not names:
            header, names = cells, _names(cells, state)
            unnamed = [at for at, name in enumerate(names) if not name]
            continue
        if len(header) > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]:
            state.warn(f"{state.place}: left out the header, which is repeated here")
            continue
        if len(cells) != len(names) or unnamed:
            _check_width(cells, names, unnamed, layout, state)
        row = dict(zip(names, map(str.strip, cells) if padded else cells, strict=False))
        if unnamed:
            del row[""]
        last = state.position, cells
        yield row


def _check_not_rows(cells: list[str], delimiter: str, state: ReadState) -> None:
    """Many TSV files quote nothing, so two stray quotes would swallow the rows between them."""
    if delimiter != "\t" or sum("\t" in cell or "\n" in cell for cell in cells) != 1:
        return
    lines = list(filter(None, "\t".join(cells).split("\n")))
    if len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines):
        raise Damaged(
            f"{state.place}: a quote joins {len(lines):,} lines that each look like a row; give "
            "--no-quotes if quotes are only text, or --quotes if this is one row"
        )


def _check_width(
    cells: list[str], names: list[str], unnamed: list[int], layout: _Layout, state: ReadState
) -> None:
    first = "the first row" if state.options.header is False else "the header"
    header = f"{first} (line {layout.header.number})"
    if len(cells) < len(names):
        raise Damaged(
            f"{state.place}: {len(cells)} of the {len(names)} cells that {header} has, "
            f"starting with {brief(cells[0], 40)}"
        )
    for at in (*unnamed, *range(len(names), len(cells))):
        if cells[at].strip():
            raise Damaged(
                f"{state.place}: {brief(cells[at], 40)} is in column {at + 1}, which has no "
                f"name in {header}; put a cell that holds {layout.delimiter!r} in quotes, or "
                f"{_ELSEWHERE}"
            )
