"""The names of a local folder in order, a page at a time, in bounded memory.

A folder gives its names unsorted, so finding the next page takes a pass over all of it. One pass
therefore keeps many pages, compressed, as a `Scan`. A cursor refers to it only weakly: whoever
lists may keep the scan or let it go, and the next pass goes on after the last name either way.
"""

import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from arrayfs.core.base.limits import KiB, MiB

_NAME_OVERHEAD = 64  # A string and its place in a list.
_BLOCK_NAMES = 1000
_SMALL_FOLDER = 256 * KiB  # Any number of threads may sort this much without asking for room.
_LEAST_WINDOW, _MOST_WINDOW = 1 * MiB, 24 * MiB


class Scan:
    """Consecutive names of a folder, as they were at one time."""

    def __init__(self, names: Sequence[str], is_last: bool, time: float) -> None:
        self.count = len(names)
        self.is_last = is_last
        self.time = time
        self._blocks = [
            zlib.compress(os.fsencode("\0".join(names[at : at + _BLOCK_NAMES])), 1)
            for at in range(0, len(names), _BLOCK_NAMES)
        ]

    def __sizeof__(self) -> int:
        return sum(map(len, self._blocks))

    def names(self, start: int, count: int) -> list[str]:
        first, skipped = divmod(start, _BLOCK_NAMES)
        blocks = self._blocks[first : -(-(start + count) // _BLOCK_NAMES)]
        names = os.fsdecode(b"\0".join(map(zlib.decompress, blocks))).split("\0")
        return names[skipped : skipped + count]


class Cursor(NamedTuple):
    after: str
    window: int
    """The bytes of names that a pass keeps."""
    scan: weakref.ref[Scan] | None = None
    """None if the next page needs a pass."""
    position: int = 0

    @property
    def working_memory(self) -> int:
        return 0 if self.scan else self.window * 5 // 4


class Page(NamedTuple):
    names: Sequence[str]
    next: Cursor | None
    time: float
    scan: Scan | None = None


def next_page(
    read: Callable[[], Iterable[str]], cursor: Cursor | None, limit: int, now: float
) -> Page:
    """`read` makes a pass. A large one is first announced, by an empty page with its cursor."""
    if cursor is None:
        if (names := _all_if_few(read())) is None:
            return Page((), Cursor("", _MOST_WINDOW), now)
        if len(names) <= limit:
            return Page(names, None, now)
        return _page_of(Scan(names, True, now), 0, limit, _MOST_WINDOW)
    if cursor.scan is None:
        names, is_last = _first_after(read(), cursor.after, cursor.window)
        if not names:
            return Page((), None, now)
        return _page_of(Scan(names, is_last, now), 0, limit, cursor.window)
    if scan := cursor.scan():
        return _page_of(scan, cursor.position, limit, cursor.window)
    # There was no room for it. Smaller scans may all fit, and so not cost a pass for each page.
    return Page((), Cursor(cursor.after, max(_LEAST_WINDOW, cursor.window // 4)), now)


def _page_of(scan: Scan, position: int, limit: int, window: int) -> Page:
    names = scan.names(position, limit)
    if position + limit < scan.count:
        following = Cursor(names[-1], window, weakref.ref(scan), position + limit)
        return Page(names, following, scan.time, scan)
    larger = min(_MOST_WINDOW, 2 * window)
    return Page(names, None if scan.is_last else Cursor(names[-1], larger), scan.time)


def _all_if_few(names: Iterable[str]) -> list[str] | None:
    kept, size = [], 0
    for name in names:
        kept.append(name)
        if (size := size + len(name) + _NAME_OVERHEAD) > _SMALL_FOLDER:
            return None
    return sorted(set(kept))


def _first_after(names: Iterable[str], after: str, window: int) -> tuple[list[str], bool]:
    """About `window` bytes of the least names past `after`, and whether there are no others."""
    kept: list[str] = []
    size, most, ceiling = 0, window * 5 // 4, None
    for name in names:
        if name > after and (ceiling is None or name < ceiling):
            kept.append(name)
            if (size := size + len(name) + _NAME_OVERHEAD) > most:
                kept.sort()
                while size > window:
                    ceiling = kept.pop()
                    size -= len(ceiling) + _NAME_OVERHEAD
    kept.sort()
    # A name that is made anew during the pass may be read twice.
    return [name for name, _ in groupby(kept)], ceiling is None
