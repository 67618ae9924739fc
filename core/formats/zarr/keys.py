"""Finding the names under which an array's chunks are really stored.

Some writers name them otherwise than their metadata says. Zarr 2.7 and older, for one, could nest
chunks in folders but had no way to say so. Every such chunk would seem absent.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from arrayfs.core.base.errors import CannotList, Denied
from arrayfs.core.formats.common.sniffing import glance
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.plan import KeyPattern

_PATTERNS = [KeyPattern(separator, prefix) for prefix in ((), ("c",)) for separator in "./"]


async def stored_patterns(
    folder: Folder, declared: KeyPattern, rank: int, is_stated: bool
) -> Sequence[KeyPattern]:
    """The pattern of the chunks' names. With several, each chunk has the first that exists.

    `is_stated` is false if `declared` is only the default for metadata that names no separator.
    """
    first = (0,) * rank
    # Listing a local folder reads all of it, so one chunk in its place is proof enough there.
    if is_stated and not folder.is_remote and await folder.has(declared.key(first)):
        return [declared]
    by_first_key = {pattern.key(first): pattern for pattern in (*_PATTERNS, declared)}
    try:
        # A listing without even the metadata may be from a time when the folder was away.
        entries = await glance(folder) or await glance(folder.fresh())
    except (CannotList, Denied):
        return [declared] if is_stated else await _probe(folder, declared, rank)
    found = [each for each in by_first_key.values() if _is_used(each, rank, entries)]
    if not found or (is_stated and declared in found):
        return [declared]
    return sorted(found, key=lambda pattern: pattern != declared)


def _is_used(pattern: KeyPattern, rank: int, entries: Sequence[Entry]) -> bool:
    name, slash, _ = pattern.key((0,) * rank).partition("/")
    fits = re.compile(re.escape(name).replace("0", "[0-9]+")).fullmatch
    return any((entry.info is None) == bool(slash) and fits(entry.name) for entry in entries)


async def _probe(folder: Folder, declared: KeyPattern, rank: int) -> Sequence[KeyPattern]:
    """Without a listing, only the first chunk can tell. If it is absent, both remain possible."""
    patterns = [declared, declared._replace(separator="/")]
    for pattern in patterns:
        with suppress(Denied):
            if await folder.has(pattern.key((0,) * rank)):
                return [pattern]
    return patterns


async def stored_key(folder: Folder, patterns: Sequence[KeyPattern], cell: Sequence[int]) -> str:
    for pattern in patterns[:-1]:
        if await folder.has(pattern.key(cell)):
            return pattern.key(cell)
    return patterns[-1].key(cell)
