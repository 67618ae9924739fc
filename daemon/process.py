"""Settings of the whole process. Only our own programs make them, never the library."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arrayfs.core.base.limits import MiB

_GIVEN_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
# Some containers allow a billion, and helpers such as fusermount3 may try to close each of them.
_MOST_DESCRIPTORS = 1 << 20
_TRIM_SECONDS = 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def raise_descriptor_limit() -> None:
    """The soft limit is low for the sake of programs that call `select`, which we do not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    _limit_descriptors(max(soft, min(hard, _MOST_DESCRIPTORS)))


@contextmanager
def given_descriptor_limit() -> Iterator[None]:
    """For starting a program on behalf of the user, which should get the user's own limit."""
    raised = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    _limit_descriptors(_GIVEN_DESCRIPTORS)
    try:
        yield
    finally:
        _limit_descriptors(raised)


def _limit_descriptors(soft: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):  # A sandbox may forbid it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def tune_malloc() -> None:
    """glibc gives each thread a heap that stays as large as it once was; we have many threads."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 2)
        mallopt(_M_MMAP_THRESHOLD, 4 * MiB)
        mallopt(_M_TRIM_THRESHOLD, 8 * MiB)


async def trim_heap() -> None:
    """By itself glibc gives back only the end of a heap, and the holes before that add up."""
    import trio  # Commands such as `--help` start sooner without it.

    with suppress(OSError, AttributeError):
        trim = ctypes.CDLL(None).malloc_trim
        while True:
            await trio.sleep(_TRIM_SECONDS)
            trim(ctypes.c_size_t(0))
