"""`open_memmap(mode="w+")` writes a header, closes the file, and at once opens it again to map it.

A writer that fails after its header leaves the same file, so only the second `open` stores zeros.
"""

import trio

from arrayfs.fusefs.inodes import Inode
from arrayfs.fusefs.writing.array_buffer import ArrayBuffer

_REOPEN_SECONDS = 5


class HeaderOnlyFiles:
    """Files closed with only a header in them, keyed by the opening thread and the path."""

    def __init__(self) -> None:
        self._closed: dict[tuple[int, str], tuple[float, Inode, ArrayBuffer]] = {}

    def __bool__(self) -> bool:
        return bool(self._closed)

    def add(self, pid: int, inode: Inode, buffer: ArrayBuffer) -> None:
        self._closed[pid, inode.path] = trio.current_time() + _REOPEN_SECONDS, inode, buffer

    def take(
        self, pid: int, path: str, kind: type[ArrayBuffer]
    ) -> tuple[Inode, ArrayBuffer] | None:
        now = trio.current_time()
        self._closed = {key: each for key, each in self._closed.items() if each[0] > now}
        if (found := self._closed.get((pid, path))) and isinstance(found[2], kind):
            return self._closed.pop((pid, path))[1:]
        return None
