"""What a verifier is, and what it reports to."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.model.content import C, Content


class Audit:
    """The findings of one run. A subclass may show them as they come."""

    def __init__(self, verifiers: "list[Verifier[Any]]") -> None:
        self.total = 0
        self.done = 0
        """Progress, in bytes."""
        self.checksums = 0
        """How many stored checksums matched, beside those that every read checks."""
        self.faults: dict[str, None] = {}
        self.digests: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.absent_chunks = 0
        self.strays: list[str] = []
        """The objects in an array's folder that belong to no chunk."""
        self._verifiers = verifiers

    async def verify(self, content: Content, name: str = "") -> str | None:
        """The SHA-256 of `content`; None if some of it is damaged. A member has a `name`."""
        verifier = next(each for each in self._verifiers if isinstance(content, each.applies_to))
        faults = len(self.faults)
        with self.part():
            digest = await verifier.run(content, self, name)
            return digest if len(self.faults) == faults else None
        return None

    @contextmanager
    def part(self) -> Iterator[None]:
        """Damage met within is recorded, and the run goes on. A failing store ends it."""
        try:
            yield
        except (Damaged, TooLarge) as error:
            self.damaged(str(error))

    def damaged(self, message: str) -> None:
        self.faults[message] = None

    def hashed(self, name: str, digest: str) -> None:
        self.digests[name] = digest

    def skip(self, name: str, reason: str) -> None:
        self.skipped[name] = reason

    def absent(self, name: str, count: int, chunks: int) -> None:
        """`count` of the `chunks` that were read of an array gave its fill value."""
        self.absent_chunks += count

    def stray(self, name: str) -> None:
        self.strays.append(name)

    def expect(self, size: int) -> None:
        self.total += size

    def advance(self, size: int) -> None:
        self.done += size


@dataclass(frozen=True)
class Verifier(Generic[C]):
    """`run(content, audit, name)` reads it all, and gives its SHA-256 unless it met damage."""

    applies_to: type[C]
    run: Callable[[C, Audit, str], Awaitable[str | None]]


def combine(digests: Mapping[str, str]) -> str:
    """One SHA-256 for named parts: that of their `DIGEST  NAME` lines, sorted by name."""
    whole = hashlib.sha256()
    for name in sorted(digests):
        line = f"{digests[name]}  {name}".replace("\\", "\\\\").replace("\n", "\\n")
        whole.update(line.encode(errors="surrogatepass") + b"\n")
    return whole.hexdigest()
