"""How urgent and how fresh a read must be. It is passed down to every step of the read."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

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
    started: float = 0
    """When streaming work began. The oldest is decoded first, as its reader needs it first."""
    scan: bool = False
    """The data is read once, so it should leave the cache as soon as it is used."""
    since: float = -math.inf
    """On trio's clock. Whatever was cached before then must be confirmed by the store."""
    pins: VersionPins | None = None
    on_download: Callable[[], None] | None = None
    """Called whenever no cache can answer, so that other requests can start beside this one."""


FOREGROUND = ReadContext()
STREAMING = ReadContext(streaming=True)
