"""Rows from JSON: a list of objects, such a list within an object, or objects one after another.

The standard decoder parses each row from a window on the text, so no file is ever held whole.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from arrayfs.core.api.datasets.sources.files import SourceFile
from arrayfs.core.api.datasets.sources.source import ReadState, Warn, brief_list
from arrayfs.core.api.datasets.sources.text import read_text
from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge, brief
from arrayfs.core.base.limits import human_size

_SPACE = re.compile("[ \t\r\n\ufeff\x1a\x1e]*")  # It includes the marks between joined files.
_TOKEN = 32  # A value that ends or fails this near the window's end may only be cut off.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has {brief(name)} more than once")
    return found


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is too large for a float")
    return number


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float, strict=True)


class _Scanner:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self._newline = ""

    @property
    def line(self) -> int:
        self._line += self._text.count(self._newline or "\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is no space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            seen = brief(self._text[self._at : self._at + 20]) if found else "the end of the file"
            raise self.refuse(f"expected {' or '.join(map(repr, allowed))}, not {seen}")
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _TOKEN or error.msg.startswith("Unterm")
                if is_cut and self._extend():
                    continue
                raise self._explain(error) from None
            except RecursionError:
                raise self.refuse("it is nested too deeply") from None
            except ValueError as error:
                raise Damaged(f"{self._name}, line {self.line}: {error}") from None
            if end <= len(self._text) - _TOKEN or not self._extend():
                self._at = end
                return value

    def items(self) -> Iterator[None]:
        """Stops before each item of a list, which the caller consumes."""
        return self._elements("[", "]")

    def members(self) -> Iterator[str]:
        """Stops before each value of an object, which the caller consumes."""
        for _ in self._elements("{", "}"):
            if self.peek() != '"':
                self.take('"')
            name = self.value()
            self.take(":")
            yield name

    def skip(self) -> None:
        for _ in {"[": self.items, "{": self.members}.get(self.peek(), lambda: [None])():
            self.value()

    def refuse(self, cause: str) -> Damaged:
        return Damaged(f"{self._name}, line {self.line}: not valid JSON: {cause}")

    def _elements(self, opening: str, ending: str) -> Iterator[None]:
        self.take(opening)
        while self.peek() != ending:
            yield
            if self.take("," + ending) == ending:
                return
        self.take(ending)

    def _explain(self, error: json.JSONDecodeError) -> Damaged:
        start, self._at = self.line, error.pos
        seen = re.split("[\r\n]", self._text[error.pos : error.pos + 20])[0]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        where = f" at {brief(seen)}" if seen else " at the end of the line"
        within = f", in the value that starts on line {start}" if start != self.line else ""
        return self.refuse(f"{cause[0].lower()}{cause[1:]}{where}{within}")

    def _extend(self) -> bool:
        """Doubles what is left of the window, so that a long value is parsed only a few times."""
        line, left = self.line, len(self._text) - self._at
        if left > limits.TEXT_ROW_BYTES:
            most = human_size(limits.TEXT_ROW_BYTES)
            raise TooLarge(f"{self._name}, line {line}: a value is over the limit of {most}")
        added, size = [], 0
        for piece in self._pieces:
            added.append(piece)
            if (size := size + len(piece)) > left:
                break
        if size:
            self._text, self._at, self._counted = "".join([self._text[self._at :], *added]), 0, 0
            self._newline = self._newline or next((c for c in "\n\r" if c in self._text), "")
        return size > 0


@contextmanager
def _scanning(file: SourceFile, state: ReadState, warn: Warn) -> Iterator[_Scanner]:
    with closing(read_text(file, state.options.encoding, warn)) as pieces:
        yield _Scanner(pieces, file.name)


def json_rows(file: SourceFile, state: ReadState, as_lines: bool) -> Generator[dict[str, Any]]:
    """With `as_lines` a lone object is a row; without, it may hold the rows."""
    state.start_file(file.name)
    if select := state.options.select:
        path = select.split(".")
    else:
        path = [] if as_lines else _find_rows(file, state)
    with _scanning(file, state, state.warn) as scanner:
        if not scanner.peek():
            raise Damaged(f"{file.name}: it is empty")
        while scanner.peek():
            for _ in _descend(scanner, path, state):
                scanner.peek()
                state.position = scanner.line
                if not isinstance(row := scanner.value(), dict):
                    raise Damaged(f"{state.place}: a row must be an object, not {brief(row, 40)}")
                yield row
            if scanner.peek() == ",":  # Lines cut out of a list keep their commas.
                scanner.take(",")


def _descend(scanner: _Scanner, path: list[str], state: ReadState) -> Iterator[None]:
    """Stops before each row of the list at `path`."""
    if not path:
        yield from scanner.items() if scanner.peek() == "[" else [None]
        return
    names, line = [], scanner.line
    for name in scanner.members() if scanner.peek() == "{" else ():
        names.append(name)
        if name == path[0]:
            yield from _descend(scanner, path[1:], state)
        else:
            scanner.skip()
    if path[0] not in names:
        there = f"it has {brief_list(names, 10)}" if names else "it is no object"
        raise BadRequest(f"{state.file}, line {line}: nothing called {brief(path[0])}; {there}")


def _find_rows(file: SourceFile, state: ReadState) -> list[str]:
    """Where the file is one object, the member that holds its rows."""
    lists, others, nested = list[str](), list[str](), 0
    with _scanning(file, state, lambda _: None) as scanner:
        if scanner.peek() != "{":
            return []
        line = scanner.line
        for name in scanner.members():
            nested += (opening := scanner.peek()) in "[{"
            holds_rows = False
            for _ in scanner.items() if opening == "[" else ():
                holds_rows |= isinstance(scanner.value(), dict)
            if opening != "[":
                scanner.skip()
            (lists if holds_rows else others).append(name)
        if scanner.peek():
            return []
    if len(lists) == 1:
        if others:
            state.warn(f"{file.name}: took the rows in {lists[0]!r}; left out {brief_list(others)}")
        return lists
    if lists:
        raise BadRequest(
            f"{file.name}, line {line}: {brief_list(lists, 10)} all hold rows; "
            "choose one with --select"
        )
    if nested and nested == len(others):
        raise BadRequest(
            f"{file.name}, line {line}: an object of {brief_list(others)}, not a list of rows; "
            "name the list with --select A.B, or save the rows as a list (in pandas, "
            "orient='records')"
        )
    return []
