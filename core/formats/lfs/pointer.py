"""Refusing a Git LFS pointer with a message that says how to get the data."""

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import KiB
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder

_MAGIC = b"version https://git-lfs"


async def refuse_pointer(file: File) -> None:
    if file.size <= KiB and await file.read_at(0, len(_MAGIC)) == _MAGIC:
        raise Damaged(
            f"{file.name}: it is a Git LFS pointer, not the data; run `git lfs pull` in its "
            "repository, or mount that as hf://org/repo"
        )


async def guess_file(folder: Folder, name: str, file: File) -> None:
    await refuse_pointer(file)
