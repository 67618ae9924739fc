"""What every source of a build is given, and what it gives."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from arrayfs.core.datasets.values import KeyedRow
from arrayfs.core.errors import BadRequest
from arrayfs.core.stores.sources import Access

Warn: TypeAlias = Callable[[str], None]

CELL_TYPES = ("text", "int", "float", "bool", "json")


@dataclass(frozen=True)
class Options:
    """How to read a source. Each is a flag of `dataset build` and a key of dataset.yaml."""

    link: bool = False
    labels: bool = True
    key: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    select: str | None = None
    subset: str | None = None
    split: str | None = None

    def allow_only(self, what: str, *names: str) -> None:
        """An option that would do nothing is a mistake, and one such as `link` a costly one."""
        for name, default in vars(Options()).items():
            if name not in names and getattr(self, name) != default:
                flag = {"labels": "no-labels", "types": "type"}.get(name, name.replace("_", "-"))
                raise BadRequest(f"--{flag} does not apply to {what}")


TEXT_OPTIONS = ("types", "encoding", "delimiter", "decimal", "header_line", "select")


@dataclass
class Reading:
    """One pass over a source."""

    options: Options
    access: Access
    warn: Warn
    """Told of whatever is left out or assumed."""
    file: str = ""
    unit: str = "line"
    position: int = 0

    @property
    def place(self) -> str:
        """Where the latest row came from, for a message."""
        return f"{self.file}, {self.unit} {self.position}" if self.position else self.file

    def enter(self, file: str, unit: str = "line") -> None:
        self.file, self.unit, self.position = file, unit, 0


@dataclass(frozen=True)
class Source:
    rows: Generator[KeyedRow]
    """Blocks, so it is not for the engine's thread. It may raise even after its last row."""
    total: int | None
    """How many rows there are, if that is known beforehand."""
    reading: Reading


def some(names: list[str], most: int = 3) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
