"""Large buffers, reused and on huge pages.

Touching a fresh GiB costs 0.8 s in 4 KiB pages and 0.2 s in huge ones; reusing it costs nothing.
A buffer's space is reused only after its last view has gone, so a thread that outlives a
cancelled read cannot write into another read's data.
"""

import math
import mmap
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.limits import GiB, KiB, MiB

Bytes: TypeAlias = bytes | memoryview
"""Flat bytes. Those that come from a cache are shared, and must not be written to."""

_PAGE = 16 * KiB
_BLOCK = 2 * MiB  # A huge page: the unit in which the kernel gives and takes memory.
_PAGES_PER_BLOCK = _BLOCK // _PAGE
_SEGMENT = 1 * GiB
POOLED = range(128 * KiB, 512 * MiB + 1)


class _Segment:
    """A stretch of address space, handed out first-fit so that touched memory is used again."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, _SEGMENT, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # The kernel may lack huge pages.
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.taken = bytearray(_SEGMENT // _PAGE)
        self.users = [0] * (_SEGMENT // _BLOCK)
        self.too_many = len(self.taken) + 1  # No free run is this long.


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._segments: list[_Segment] = []
        self._idle: set[tuple[int, int]] = set()
        # Finalizers run at any moment, even inside the lock, so they only leave a note.
        self._returned: deque[tuple[int, int, int]] = deque()
        self._busy_blocks = 0
        self._taken_pages = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        count = -(-size // _PAGE)
        with self._lock:
            self._collect()
            number, first = self._find(count)
            self._mark(number, first, count, +1)
        buffer = np.frombuffer(self._segments[number].memory, np.uint8, size, first * _PAGE)
        weakref.finalize(buffer, self._returned.append, (number, first, count)).atexit = False
        return buffer

    def shrink(self, idle_bytes: int) -> None:
        if len(self._idle) * _BLOCK <= idle_bytes:
            return
        with self._lock:
            surplus = len(self._idle) - idle_bytes // _BLOCK
            for number, block in sorted(self._idle)[-surplus:] if surplus > 0 else ():
                self._segments[number].memory.madvise(mmap.MADV_DONTNEED, block * _BLOCK, _BLOCK)
                self._idle.remove((number, block))

    def usage(self) -> tuple[int, int]:
        if self._returned:
            with self._lock:
                self._collect()
        taken = self._taken_pages * _PAGE
        return taken, self._busy_blocks * _BLOCK - taken

    def _find(self, count: int) -> tuple[int, int]:
        for number, segment in enumerate(self._segments):
            if count < segment.too_many:
                if (first := segment.taken.find(bytes(count))) >= 0:
                    return number, first
                segment.too_many = count
        self._segments.append(_Segment())
        return len(self._segments) - 1, 0

    def _collect(self) -> None:
        while self._returned:
            number, first, count = self._returned.popleft()
            self._mark(number, first, count, -1)
            self._segments[number].too_many = _SEGMENT

    def _mark(self, number: int, first: int, count: int, change: int) -> None:
        segment = self._segments[number]
        segment.taken[first : first + count] = (b"\1" if change > 0 else b"\0") * count
        self._taken_pages += change * count
        for block in range(first // _PAGES_PER_BLOCK, (first + count - 1) // _PAGES_PER_BLOCK + 1):
            if segment.users[block] == 0:
                self._idle.discard((number, block))
                self._busy_blocks += 1
            segment.users[block] += change
            if segment.users[block] == 0:
                self._idle.add((number, block))
                self._busy_blocks -= 1


_pool = _Pool()
# Another thread may hold the lock at a fork, and would not be there to release it.
os.register_at_fork(
    before=_pool._lock.acquire,
    after_in_parent=_pool._lock.release,
    after_in_child=_pool._lock.release,
)


def allocate(size: int) -> NDArray[np.uint8]:
    """`size` bytes of any content. Safe in any thread."""
    return _pool.allocate(size) if size in POOLED else np.empty(size, np.uint8)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `numpy.empty`, from the pool."""
    if dtype.hasobject:  # Stale bytes would be taken for pointers.
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize))


def bytes_of(array: NDArray[Any]) -> memoryview:
    """The bytes of a C-contiguous array of any type, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def release_idle(keep: int) -> None:
    """Give unused memory back to the kernel, all but `keep` bytes."""
    _pool.shrink(keep)


def usage() -> tuple[int, int]:
    """The bytes of all live buffers, and of the gaps that share a huge page with one."""
    return _pool.usage()
