"""A read of a chunked array as plain data: what the planner makes and the executor runs.

Nothing here holds a function, a buffer or a connection, so a batch can cross into native code or
another process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.codecs.chunks import ChunkCodec
from arrayfs.core.io.source import ObjectId
from arrayfs.core.stores.backend import ObjectInfo

CELL, START, STOP, OUT_START, OUT_STOP, EXTENT = FIELDS = range(6)
"""What a task says of each axis: which chunk, the indices that are wanted within it, where those
go in the destination, and how much of the chunk lies within the array."""


class KeyPattern(NamedTuple):
    """Names each chunk's object by its cell, so that planning needs no step for each chunk."""

    separator: str
    prefix: tuple[str, ...] = ()
    bounds: tuple[tuple[int, int], ...] = ()
    """To name chunks by `START-STOP` instead: the origin and chunk size of the leading axes."""

    def key(self, cell: Sequence[int], extent: Sequence[int] = ()) -> str:
        if not self.bounds:
            return self.separator.join([*self.prefix, *map(str, cell)]) or "0"
        starts = [origin + size * at for (origin, size), at in zip(self.bounds, cell, strict=False)]
        return self.separator.join(f"{a}-{a + n}" for a, n in zip(starts, extent, strict=False))


class Location(NamedTuple):
    """A whole object, or a `part` of the `pinned` version of one.

    In an array that stands on a byte source, only `part` counts.
    """

    key: str = ""
    part: range | None = None
    pinned: ObjectInfo | None = None
    codec: int = 0
    """Which of the batch's codecs decodes the chunk."""


Locations: TypeAlias = KeyPattern | Sequence[Location | None]
"""A sequence has one for each task. None means that an index calls the chunk absent."""


class Fallback(NamedTuple):
    """An absent object may be stored compressed, with `suffix` after its key."""

    suffix: str
    compression: str


class Batch(NamedTuple):
    storage: ObjectId
    """The folder that keys are relative to, or the byte source."""
    tasks: NDArray[np.int64]
    """Of the shape (tasks, `FIELDS`, axes). A large uncompressed chunk takes several tasks."""
    steps: tuple[int, ...]
    """Between the wanted indices of each axis."""
    locations: Locations
    codecs: Sequence[ChunkCodec]
    chunk_bytes: int
    stored_limit: int
    """A larger object is damaged."""
    fill: NDArray[Any] | None
    """What an absent chunk holds. With None, its place in the destination is left alone."""
    fallbacks: Sequence[Fallback] = ()
    read_once: bool = False
    """Chunks that are read whole need not stay in the cache."""

    def location(self, row: int, cell: Sequence[int], extent: Sequence[int]) -> Location | None:
        found = self.locations
        return Location(found.key(cell, extent)) if isinstance(found, KeyPattern) else found[row]

    def take(self, rows: list[int]) -> "Batch":
        found = self.locations
        chosen = found if isinstance(found, KeyPattern) else [found[row] for row in rows]
        return self._replace(tasks=self.tasks[rows], locations=chosen)
