"""The memory cache. It gets whatever part of the budget running work has not been charged for."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from arrayfs.core.base.limits import MiB
from arrayfs.core.native._native import LEAST_POOLED, pool_shrink, pool_usage

_ENTRY_OVERHEAD = 600  # The key, the entry and their places in the table.
_UNCOUNTED_BUSY = 16 * MiB  # Gaps between live buffers, and the buffers of small jobs.
_UNCOUNTED_IDLE = 8 * MiB  # Buffers kept for reuse.


class _Entry(NamedTuple):
    value: Any
    size: int
    on_drop: Callable[[], None] | None


class MemoryCache:
    """Least recently used goes first, except that `awaited` entries go last.

    Those are pieces fetched for a reader who has yet to arrive: evicting one wastes all the work.
    Use it on the trio thread only.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.hits = self.misses = 0
        self.owns_buffers = False
        """Whether every buffer of the process counts against the budget, charged for or not.

        A chunk may be evicted while it waits to be decoded, and a buffer takes whole pages. It is
        false in a library, whose caller may keep any number of buffers.
        """
        self._ordinary: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._awaited: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._awaited_bytes = self._small_bytes = self._external = 0

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        for tier in (self._ordinary, self._awaited):
            if (entry := tier.get(key)) is not None:
                tier.move_to_end(key)
                self.hits += 1
                return entry.value
        self.misses += 1
        return None

    def put(
        self,
        key: Hashable,
        value: Any,
        size: int,
        *,
        awaited: bool = False,
        on_drop: Callable[[], None] | None = None,
    ) -> None:
        """Keep `value` if it can fit. `on_drop` is called when it is no longer kept."""
        self.drop(key)
        entry = _Entry(value, size + _ENTRY_OVERHEAD, on_drop)
        if entry.size > self.budget:
            if on_drop:
                on_drop()
            return
        (self._awaited if awaited else self._ordinary)[key] = entry
        self._awaited_bytes += entry.size * awaited
        self.used += entry.size
        if entry.size < LEAST_POOLED:
            self._small_bytes += entry.size
        self._make_room()

    def demote(self, key: Hashable) -> None:
        """Make an awaited entry an ordinary one."""
        if (entry := self._awaited.pop(key, None)) is not None:
            self._awaited_bytes -= entry.size
            self._ordinary[key] = entry

    def drop(self, key: Hashable) -> None:
        self.demote(key)
        if (entry := self._ordinary.pop(key, None)) is not None:
            self.used -= entry.size
            if entry.size < LEAST_POOLED:
                self._small_bytes -= entry.size
            if entry.on_drop:
                entry.on_drop()

    def drop_where(self, condition: Callable[[Any], bool]) -> None:
        for key in list(filter(condition, [*self._ordinary, *self._awaited])):
            self.drop(key)

    def set_external(self, size: int) -> None:
        """Keep `size` bytes of the budget free for memory outside the cache: the inode table."""
        self.used += size - self._external
        self._external = size
        self._make_room()

    def resize(self, budget: int) -> None:
        self.budget = budget
        self._make_room()

    @contextmanager
    def charge(self, size: int) -> Iterator[None]:
        """Count `size` bytes of working memory against the budget. It evicts, and never waits."""
        self.used += size
        try:
            self._make_room()
            yield
        finally:
            self.used -= size

    def _make_room(self) -> None:
        live, uncounted = pool_usage()
        if self.owns_buffers:
            uncounted += max(0, live - (self.used - self._small_bytes - self._external))
        room = self.budget - max(0, uncounted - _UNCOUNTED_BUSY)
        while self.used > room and (self._ordinary or self._awaited):
            crowded = self._awaited_bytes > self.budget // 2
            tier = self._awaited if crowded or not self._ordinary else self._ordinary
            self.drop(next(iter(tier)))
        pool_shrink(max(0, room - self.used) + _UNCOUNTED_IDLE)
