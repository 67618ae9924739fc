"""Which stored elements a call touches, so that calls on the same ones keep their order."""

import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import trio

from arrayfs.core.api import blocking
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.numeric import regions
from arrayfs.core.views.cast import Cast
from arrayfs.core.views.decode import Decoded
from arrayfs.core.views.indexed import Indexed, compose

T = TypeVar("T")

_MOST_WRITES = 1024  # Each call is compared with all that are unfinished.


@dataclass(frozen=True)
class Footprint:
    """A box of a stored array, around the elements of a view."""

    array: ChunkedArray
    box: Sequence[range]
    """A box with no axes overlaps every other."""

    def overlaps(self, other: "Footprint") -> bool:
        for a, b in zip(self.box, other.box, strict=False):
            if a.start >= b.stop or b.start >= a.stop:
                return False
        return True


def stored_under(array: Array) -> ChunkedArray | None:
    while isinstance(array, View):
        array = array.base
    if isinstance(array, ChunkedArray) and isinstance(array.storage, Folder):
        return array if array.storage.is_writable else None
    return None


def footprint_of(array: Array) -> Footprint | None:
    """None if no write can change the elements of `array`."""
    if (stored := stored_under(array)) is None or not all(array.shape):
        return None
    box = regions.whole(array.shape)
    while isinstance(array, View):
        if isinstance(array, Indexed):
            found = {axis: range(at, at + 1) for axis, at in array.fixed.items()}
            for pick, wanted in zip(array.picks, box, strict=True):
                if pick.source is not None:
                    found[pick.source] = _span(compose(pick.indices, wanted))
            box = tuple(found[axis] for axis in range(len(found)))
        elif not (array.is_transparent or isinstance(array, Cast | Decoded)):
            box = regions.whole(array.base.shape)
        array = array.base
    return Footprint(stored, box)


def _span(indices: Sequence[int]) -> range:
    ends = (indices[0], indices[-1]) if isinstance(indices, range) else indices
    return range(min(ends), max(ends) + 1)


class _Unfinished:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.reads: dict[trio.Event, tuple[str, Footprint]] = {}
        self.writes: dict[trio.Event, tuple[str, Footprint]] = {}


def in_order(
    work: Callable[..., Awaitable[T]], footprint: Footprint | None, *, writes: bool, waited: bool
) -> Callable[..., Awaitable[T]]:
    """Wrap `work` to wait for earlier calls that overlap it, unless both only read.

    The result must be run. A call that is `waited` for is not recorded for later ones to wait on,
    since its thread can make no other call meanwhile.
    """
    if footprint is None:
        return work
    state, done, name = _unfinished, trio.Event(), footprint.array.folder.locate()
    own = state.writes if writes else state.reads
    with state.changed:
        while writes and not waited and len(own) >= _MOST_WRITES:
            blocking.runtime().check_may_wait()
            state.changed.wait()
        earlier = [
            event
            for calls in (state.writes, state.reads)[: 1 + writes]
            for event, (where, other) in calls.items()
            if where == name and footprint.overlaps(other)
        ]
        if not waited:
            own[done] = name, footprint

    async def run(*arguments: object) -> T:
        try:
            while earlier:
                await earlier.pop().wait()
            return await work(*arguments)
        finally:
            with state.changed:
                own.pop(done, None)
                state.changed.notify_all()
            done.set()

    return run


def _reset_after_fork() -> None:
    global _unfinished
    _unfinished = _Unfinished()


_unfinished = _Unfinished()
os.register_at_fork(after_in_child=_reset_after_fork)
