"""What has been fetched from below a folder, so that its metadata is checked only when in doubt."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import trio

from arrayfs.core.io.source import ObjectId
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import ObjectInfo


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
    return engine.cache, source.rpartition("#")[0], prefix


def watch(engine: Engine, folder: ObjectId, *ignored: str) -> Activity:
    """Note the fetches below `folder` for as long as the result lives."""
    activity = _watched.setdefault(_slot(engine, folder.source, folder.key), Activity(ignored))
    activity.ignored = ignored
    # The cache keeps it alive, so that opening the folder again can use the cached objects.
    engine.cache.put(("activity", folder.source, folder.key), activity, len(ignored[0]))
    return activity


def note_reply(engine: Engine, source: str, key: str, info: ObjectInfo | None) -> None:
    """The store has just given the object `key`, or said that there is none."""
    end = len(key)
    while end >= 0:
        end = key.rfind("/", 0, end)
        activity = _watched.get(_slot(engine, source, key[: end + 1]))
        if activity and key not in activity.ignored:
            activity.last_reply = trio.current_time()
            if info:
                activity.newest_ns = max(activity.newest_ns, info.mtime_ns or math.inf)
            else:
                activity.last_absence = activity.last_reply
