"""How urgent and how fresh a read must be. It is passed down to every step of the read."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import trio

_SMALL_BYTES = 32 << 20
_serials = itertools.count()


class VersionPins:
    """Ties the reads of one file together, so that it never mixes two versions of a chunk.

    The native cache remembers the version that each chunk had at first.
    """

    __slots__ = ("has_stalled", "serial")

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.has_stalled = False
        """A reply for this file has stalled, so it is worth reading further ahead."""


@dataclass(frozen=True, slots=True)
class ReadContext:
    streaming: bool = False
    """Bulk work for a sequential reader. It yields to other reads, and keeps nothing decoded."""
    bulky: bool = False
    """Part of a large read. It yields to small reads, though it may be cut into small parts."""
    started: float = 0
    """When bulky or streaming work began. The oldest goes first, as it is needed first."""
    scan: bool = False
    """The data is read once, so it should leave the cache as soon as it is used."""
    since: float = -math.inf
    """On trio's clock. Whatever was cached before then must be confirmed by the store."""
    pins: VersionPins | None = None
    on_download: Callable[[], None] | None = None
    """Called whenever no cache can answer, so that other requests can start beside this one."""

    def for_work(self, decoded_bytes: int) -> "ReadContext":
        """The context for a read that decodes that much in all."""
        if decoded_bytes <= _SMALL_BYTES or self.streaming or self.bulky:
            return self
        return replace(self, bulky=True, started=trio.current_time())


FOREGROUND = ReadContext()
STREAMING = ReadContext(streaming=True)
