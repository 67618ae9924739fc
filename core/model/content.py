"""What lies behind an `@`, and the verbs and encodings that apply to it."""

from abc import ABC
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from arrayfs.core.base.errors import Denied
from arrayfs.core.io.file import File

Item: TypeAlias = "Content | File"


@dataclass(frozen=True, slots=True)
class Member:
    """A line of a listing."""

    name: str
    file: File | None = None
    """None for a folder, which is not opened until it is entered."""


class Content(ABC):
    """Something decoded, shown as a folder. Immutable, and it fetches no data until asked."""

    kind: ClassVar[str | None]
    """As in `info.json`. None for a mere folder of members, which lists no `info.json`."""
    format: str
    name: str
    """The stored thing that it comes from, for messages."""
    verbs: ClassVar[Sequence["Verb[Any]"]] = ()
    """The views that only this class has."""

    async def describe(self) -> dict[str, Any]:
        """What `info.json` says besides `kind`, `format`, `files` and `views`."""
        return {}

    async def member(self, name: str) -> "Item | None":
        """The member whose unescaped name is `name`."""
        return None

    async def members(self) -> AsyncGenerator[Member]:
        nothing: tuple[Member, ...] = ()
        for member in nothing:
            yield member


C = TypeVar("C", bound=Content)
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Verb(Generic[C]):
    """`name=arguments` in a path. `apply` raises BadRequest for bad arguments."""

    name: str
    applies_to: type[C]
    usage: str
    apply: Callable[[C, str], Awaitable[Content]]


@dataclass(frozen=True)
class Encoding(Generic[C]):
    """A file, or folder, that every content of a kind has."""

    name: str
    applies_to: type[C]
    encode: Callable[[C], Awaitable[Item]]
    listed: bool = False


async def first_recognised(
    candidates: Iterable[T], attempt: Callable[[T], Awaitable[R | None]]
) -> R | None:
    """A missing marker is Denied without the right to list, so Denied is raised only at the end."""
    denied = None
    for candidate in candidates:
        try:
            if found := await attempt(candidate):
                return found
        except Denied as error:
            denied = denied or error
    if denied:
        raise denied
    return None
