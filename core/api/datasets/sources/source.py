"""The options and the state with which a source is read, and the rows that it gives."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.datasets.values import KeyedRow
from arrayfs.core.stores.sources import Access

Warn: TypeAlias = Callable[[str], None]

_CELL_TYPES = ("text", "int", "float", "bool", "json")


@dataclass(frozen=True)
class Options:
    """How to read a source. Each is a flag of `dataset build` and a key of dataset.yaml."""

    link: bool = False
    labels: bool = True
    key: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    decimal: str | None = None
    header: bool | None = None
    header_line: int | None = None
    select: str | None = None
    subset: str | None = None
    split: str | None = None

    def allow_only(self, what: str, *names: str) -> None:
        """Refuses every other option, since ignoring one such as `link` could be costly."""
        for name, default in vars(Options()).items():
            if name not in names and getattr(self, name) != default:
                flag = {"labels": "no-labels", "types": "type"}.get(name, name.replace("_", "-"))
                flag = f"no-{flag}" if default is None and getattr(self, name) is False else flag
                raise BadRequest(f"--{flag} does not apply to {what}")


TEXT_OPTIONS = (
    "types",
    "encoding",
    "delimiter",
    "quotes",
    "decimal",
    "header",
    "header_line",
    "select",
)


def _encoding(name: str) -> str:
    try:
        b"0000".decode(name, "ignore")
    except (LookupError, ValueError):
        raise BadRequest(f"{brief(name)} is no known encoding; try utf-8 or cp1252") from None
    return name


def _delimiter(text: str) -> str:
    text = "\t" if text.lower() in ("tab", "\\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise BadRequest(f"it must be one character, or tab, not {brief(text)}")
    return text


def _decimal(mark: str) -> str:
    if mark not in (".", ","):
        raise BadRequest(f"it must be '.' or ',', not {brief(mark)}")
    return mark


def _types(types: Mapping[str, str]) -> Mapping[str, str]:
    for column, kind in types.items():
        if kind not in _CELL_TYPES:
            known = ", ".join(_CELL_TYPES)
            raise BadRequest(f"the type of {brief(column)} is one of {known}, not {brief(kind)}")
    return types


CHECKS: dict[str, Callable[[Any], Any]] = {
    "encoding": _encoding,
    "delimiter": _delimiter,
    "decimal": _decimal,
    "types": _types,
}
"""Each validates an option, and returns its value for `Options` or raises BadRequest."""


@dataclass
class ReadState:
    """The settings of one pass over a source, and the position that it has reached."""

    options: Options
    access: Access
    warn: Warn
    """Is called with a message whenever something is left out or assumed."""
    file: str = ""
    unit: str = "line"
    position: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    """The columns seen, in order. Recording stops once all that `--type` names are here."""

    @property
    def place(self) -> str:
        """Where the latest row came from, for a message."""
        return f"{self.file}, {self.unit} {self.position}" if self.position else self.file

    def start_file(self, file: str, unit: str = "line") -> None:
        self.file, self.unit, self.position = file, unit, 0


@dataclass(frozen=True)
class RowSource:
    rows: Generator[KeyedRow]
    """Iterating blocks, so keep it off the engine's thread. It may raise after its last row."""
    total: int | None
    """How many rows there are, if that is known beforehand."""
    state: ReadState


def brief_list(names: list[str], most: int = 3) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
