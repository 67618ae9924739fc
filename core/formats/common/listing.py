"""Listing a folder that may be a dataset, or may be a million pictures."""

from contextlib import aclosing

from arrayfs.core.base import limits
from arrayfs.core.base.errors import TooLarge
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.folder import Folder

_GLANCED_ENTRIES = 900  # Within a store's first page.


async def glance(folder: Folder, most: int = _GLANCED_ENTRIES) -> list[Entry]:
    """The first entries, which are enough to tell what it is."""
    found = []
    async with aclosing(folder.entries()) as entries:
        async for entry in entries:
            found.append(entry)
            if len(found) == most:
                break
    return found


async def every_entry(folder: Folder) -> list[Entry]:
    if len(found := await glance(folder, limits.SHARDS + 1)) > limits.SHARDS:
        raise TooLarge(f"{folder.locate()}: more shards than the limit of {limits.SHARDS:,}")
    return found
