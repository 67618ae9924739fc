"""A folder of pictures, sounds or films: a row for each, keyed by its path. Nothing is decoded."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from arrayfs.core.api.datasets.sources.features import is_mask, media_type
from arrayfs.core.api.datasets.sources.files import SourceFile, SourceFolder, suffix_of
from arrayfs.core.api.datasets.sources.source import ReadState, brief_list
from arrayfs.core.api.datasets.sources.tables import check_types, format_by_name, table_rows
from arrayfs.core.api.datasets.sources.text import plain_text
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.datasets.values import MEDIA_KINDS, KeyedRow, Media

_SUFFIXES = {suffix: suffix for suffix in [*MEDIA_KINDS, "heic", "heif", "aiff", "mpg", "wmv"]}
_SUFFIXES |= {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "aif": "aiff", "mpeg": "mpg"}
_NAME_COLUMN = re.compile("file[ _-]?name", re.IGNORECASE)
_MORE_FILES = "_file_name"
_MAX_ROW_WARNINGS = 5


def is_media(path: str) -> bool:
    return suffix_of(path) in _SUFFIXES


def is_metadata(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return name.partition(".")[0] == "metadata" and format_by_name(name) is not None


def _normalized(path: str) -> str:
    """The path in NFC, so that keys are the same in any locale and on macOS, which uses NFD."""
    if path.isascii():
        return path
    with suppress(UnicodeError):
        path = path.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", path)


class MediaFolder:
    def __init__(self, root: SourceFolder, paths: Sequence[str], state: ReadState) -> None:
        self._root, self._state = root, state
        self.paths = self._by_key(paths)
        self._folded: dict[str, list[str]] = defaultdict(list)
        self._columns: dict[str, dict[str, Any]] = {}
        self._attached: dict[str, dict[str, str]] = defaultdict(dict)
        self._captions: dict[str, str] = {}
        media = set(filter(is_media, self.paths))
        others = sorted(self.paths.keys() - media)
        tables = list(filter(is_metadata, others))
        texts = [key for key in others if suffix_of(key) == "txt"]
        for key in self.paths if tables else ():
            self._folded[key.casefold()].append(key)
        self._read_metadata(tables)
        check_types(state)
        attached = {key for columns in self._attached.values() for key in columns.values()}
        self.keys = sorted((media - attached) | self._columns.keys())
        self._find_captions(texts)
        used = {*self.keys, *tables, *attached, *self._captions.values()}
        self.left_out = [key for key in others if key not in used]

    def rows(self, keys: Sequence[str]) -> Generator[KeyedRow]:
        state, overruled = self._state, set[str]()
        wanted = (self.paths[each] for key in keys for each in self._files_of(key))
        with closing(self._root.read_many(wanted)) as contents:
            for key in keys:
                state.start_file(self._root.locate(key))
                row: dict[str, Any] = {"file": self._media(key, contents), "file_name": key}
                if state.options.labels and (folder := key.rpartition("/")[0]):
                    row["label"] = folder.rpartition("/")[2]
                if key in self._captions:
                    row["caption"] = self._caption(self._captions[key], next(contents))
                for column, other in self._attached.get(key, {}).items():
                    row[column] = self._media(other, contents, is_mask(column))
                if key in self._columns:
                    self._merge(row, self._columns[key], overruled)
                yield key, row

    def _files_of(self, key: str) -> Iterator[str]:
        """The files that `rows` reads for one row, in the order in which it reads them."""
        is_stored = not self._state.options.link
        if is_stored:
            yield key
        if key in self._captions:
            yield self._captions[key]
        if is_stored and key in self._attached:
            yield from self._attached[key].values()

    def _caption(self, key: str, data: bytes | str) -> str:
        if isinstance(data, str):
            data = self._root.read(self.paths[key])
        name, state = self._root.locate(key), self._state
        return plain_text(data, name, state.options.encoding, state.warn).strip()

    def _media(self, key: str, contents: Iterator[bytes | str], mask: bool = False) -> Media:
        data = self._root.link(self.paths[key]) if self._state.options.link else next(contents)
        if data == b"":
            self._state.warn(f"{self._root.locate(key)}: the file is empty")
        return Media(data, _SUFFIXES.get(suffix_of(key)) or media_type(key), mask=mask)

    def _merge(self, row: dict[str, Any], columns: dict[str, Any], overruled: set[str]) -> None:
        for column, value in columns.items():
            if column in row and value in (None, ""):
                continue
            if row.get(column, value) != value and column not in overruled:
                overruled.add(column)
                self._state.warn(
                    f"{self._state.place}: the metadata gives the {column} {brief(value, 40)} "
                    f"rather than {brief(row[column], 40)}, and wins in every row"
                )
            row[column] = value

    def _by_key(self, paths: Sequence[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for path in paths:
            key = _normalized(path)
            if not key.isascii() and re.search("[\ud800-\udfff]", key):
                if is_media(path):
                    name = self._root.locate(path).encode(errors="surrogateescape")
                    raise Damaged(f"{repr(name)[2:-1]}: its name is not UTF-8; rename it")
            elif found.setdefault(key, path) != path:
                raise Damaged(
                    f"{self._root.locate(key)}: two files have this name, with its accents "
                    "written in different ways; rename or remove one"
                )
        return found

    def _find_captions(self, texts: list[str]) -> None:
        """The caption of cat.jpg is in cat.txt or cat.jpg.txt."""
        by_stem = defaultdict(list)
        for text in texts:
            by_stem[text[:-4]].append(text)
        for key in self.keys if texts else ():
            found = by_stem.get(key) or by_stem.get(key.rpartition(".")[0])
            if found and found != [key]:
                if len(found) > 1:
                    raise Damaged(f"{self._root.locate(key)}: {brief_list(found)} both caption it")
                self._captions[key] = found[0]

    def _read_metadata(self, tables: list[str]) -> None:
        folders: dict[str, str] = {}
        places: dict[str, str] = {}
        for key in tables:
            if (other := folders.setdefault(key.rpartition("/")[0], key)) != key:
                raise Damaged(f"{self._root.locate(key)}: {other} lies beside it; keep only one")
        for key in tables:
            file, matched, unmatched = SourceFile(self._root, self.paths[key]), 0, []
            for row in table_rows(file, format_by_name(key) or "", self._state):
                written = self._pop_name(row)
                if (found := self._find(file, written)) is None:
                    unmatched.append(f"{self._state.place}: there is no file {brief(written)}")
                    continue
                if found in places:
                    raise Damaged(
                        f"{self._state.place}: {brief(written)} has a row already, at "
                        f"{places[found]}"
                    )
                places[found], matched = self._state.place, matched + 1
                self._attach(file, found, row)
                self._columns[found] = row
            if unmatched and not matched:
                raise Damaged(
                    f"{unmatched[0]}, nor any other that it names, relative to its folder"
                )
            for problem in unmatched[:_MAX_ROW_WARNINGS]:
                self._state.warn(f"{problem}, so its row is left out")
            if more := len(unmatched[_MAX_ROW_WARNINGS:]):
                self._state.warn(f"{file.name}: left out {more:,} more rows that have no file")

    def _pop_name(self, row: dict[str, Any]) -> str:
        named = [name for name in row if _NAME_COLUMN.fullmatch(name)] or {"file"} & row.keys()
        column = "file_name" if "file_name" in row else next(iter(named), None)
        if column is None:
            raise Damaged(
                f"{self._state.place}: no column 'file_name' says which file the row is for; "
                f"it has {brief_list(list(row), 20)}"
            )
        if not isinstance(written := row.pop(column), str) or not written.strip():
            raise Damaged(f"{self._state.place}: {column} is {brief(written)}, not a file's name")
        if "file" in row:
            raise Damaged(f"{self._state.place}: 'file' is the column of the media; rename yours")
        return written

    def _attach(self, file: SourceFile, key: str, row: dict[str, Any]) -> None:
        """A column `mask_file_name` names the file for the column `mask`."""
        for name, written in row.items():
            column = name.removesuffix(_MORE_FILES)
            is_free = column and column not in row and column not in ("file", "label", "caption")
            if is_free and isinstance(written, str) and written.strip():
                if (found := self._find(file, written)) is None:
                    raise Damaged(f"{self._state.place}: there is no file {brief(written)}")
                self._attached[key][column] = found

    def _find(self, table: SourceFile, written: str) -> str | None:
        """The key of a named file. Case may differ, since Windows and macOS ignore it."""
        try:
            keys = [_normalized(table.resolve(name)) for name in (written, written.strip())]
        except BadRequest as error:
            raise Damaged(f"{self._state.place}: {error}") from None
        if exact := next((key for key in keys if key in self.paths), None):
            return exact
        if len(alike := self._folded.get(keys[1].casefold(), [])) > 1:
            raise Damaged(
                f"{self._state.place}: {brief(written)} may be any of {brief_list(alike)}"
            )
        return alike[0] if alike else None
