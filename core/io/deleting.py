"""Listing a folder by name, and deleting all that lies below one."""

from collections.abc import Callable
from contextlib import aclosing, suppress

from arrayfs.core.base.errors import NotEmpty, NotFound
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.folder import Folder
from arrayfs.core.stores.backend import ObjectInfo

_CONCURRENT_LISTINGS = 32
_CONCURRENT_FILES = 32
_CONCURRENT_FOLDERS = 4


async def names_in(folder: Folder) -> set[str]:
    """As it is now."""
    async with aclosing(folder.fresh().entries()) as entries:
        return {entry.name async for entry in entries}


async def objects_under(
    folder: Folder, enters: Callable[[str], bool] = lambda _: True
) -> dict[str, ObjectInfo]:
    """List the objects below `folder` by path, skipping the subfolders that `enters` rejects."""
    folder = folder.fresh()
    found: dict[str, ObjectInfo] = {}
    pending = [""]

    async def visit(prefix: str) -> None:
        async with aclosing(folder.child(prefix).entries()) as entries:
            async for name, info, _ in entries:
                if info:
                    found[prefix + name] = info
                elif enters(prefix + name):
                    pending.append(f"{prefix}{name}/")

    while pending:
        level, pending = pending, []
        await for_each(visit, level, _CONCURRENT_LISTINGS)
    return found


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
