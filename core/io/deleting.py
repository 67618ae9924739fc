"""Listing a folder by name, and deleting all that lies below one."""

from contextlib import aclosing, suppress

from arrayfs.core.base.errors import NotEmpty, NotFound
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.folder import Folder

_CONCURRENT_FILES = 32
_CONCURRENT_FOLDERS = 4


async def names_in(folder: Folder) -> set[str]:
    """As it is now."""
    async with aclosing(folder.fresh().entries()) as entries:
        return {entry.name async for entry in entries}


async def delete_all(folder: Folder, sparing: str = "") -> None:
    """The folder itself too, unless it holds the file `sparing`."""
    async with aclosing(folder.fresh().entries()) as entries:
        found = [entry async for entry in entries if entry.name != sparing]
    await for_each(folder.delete, [e.name for e in found if e.info], _CONCURRENT_FILES)
    below = [folder.child(entry.name) for entry in found if not entry.info]
    await for_each(delete_all, below, _CONCURRENT_FOLDERS)
    if isinstance(folder, BucketFolder) and not folder.is_remote and not sparing:
        with suppress(NotEmpty, NotFound):
            await folder.bucket.store.remove_folder(key := folder.prefix.rstrip("/"))
            folder.bucket.note_change(key)
