"""What has been fetched from below a folder, so that its metadata is checked only when in doubt."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import trio

from arrayfs.core.runtime.engine import Engine
from arrayfs.core.runtime.jobs import Summary


@dataclass(eq=False)
class Activity:
    """Shared by all who read the folder, as they share its cached objects. Times are trio's."""

    ignored: tuple[str, ...]
    """The keys of the metadata, since checking it must not call for another check."""
    document: object = None
    """The metadata with which the folder was last opened."""
    trusted_since: float = field(default_factory=trio.current_time)
    """What was cached before this may belong to an array that was here earlier."""
    last_reply: float = -math.inf
    last_absence: float = -math.inf
    newest_ns: float = -math.inf
    """The latest modification time in any reply."""


_watched: WeakValueDictionary[Hashable, Activity] = WeakValueDictionary()


def _slot(engine: Engine, source: str, prefix: str) -> Hashable:
    """Only the source's URL counts, as a detached bucket fills the same disk cache."""
    # The cache keeps the values alive, so a reference to it here would keep it alive for ever.
    return id(engine.cache), source.rpartition("#")[0], prefix


def watch(engine: Engine, source: str, prefix: str, *ignored: str) -> Activity:
    """Note the fetches below `prefix` for as long as the result lives."""
    activity = _watched.setdefault(_slot(engine, source, prefix), Activity(ignored))
    activity.ignored = ignored
    # The cache keeps it alive, so that opening the folder again can use the cached objects.
    engine.cache.put(("activity", source, prefix), activity, len(ignored[0]))
    return activity


def note_replies(engine: Engine, source: str, summary: Summary, key_of: Callable[[], str]) -> None:
    """A read has used what the store said of some objects in the folder of that key."""
    if summary.last_reply == -math.inf:
        return
    key = key_of()
    end = len(key)
    while end >= 0:
        end = key.rfind("/", 0, end)
        activity = _watched.get(_slot(engine, source, key[: end + 1]))
        if activity and key not in activity.ignored:
            activity.last_reply = max(activity.last_reply, summary.last_reply)
            activity.last_absence = max(activity.last_absence, summary.last_absence)
            activity.newest_ns = max(activity.newest_ns, summary.newest_ns)
