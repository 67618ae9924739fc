"""The ceiling: plain pyfuse3 serving files from memory. `python -m ... FOLDER MOUNTPOINT`."""

import errno
import os
import stat
import sys
from pathlib import Path

import pyfuse3
import trio

HOUR = 3600


class FromMemory(pyfuse3.Operations):
    """An inode is a position in a list, and a handle is an inode."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.contents: list = [None]
        self.attributes: list = [None]
        self.listings: dict[int, list[tuple[bytes, int]]] = {}
        self.load(folder)

    def load(self, path: Path) -> int:
        entry = pyfuse3.EntryAttributes()
        entry.st_ino = inode = len(self.contents)
        entry.entry_timeout = entry.attr_timeout = HOUR
        entry.st_nlink, entry.st_blksize = 1, 4096
        self.attributes.append(entry)
        if path.is_dir():
            entry.st_mode = stat.S_IFDIR | 0o755
            self.contents.append(names := {})
            names.update((os.fsencode(child.name), self.load(child)) for child in path.iterdir())
            self.listings[inode] = list(names.items())
        else:
            self.contents.append(memoryview(path.read_bytes()))
            entry.st_mode, entry.st_size = stat.S_IFREG | 0o644, len(self.contents[inode])
        return inode

    async def lookup(self, parent, name, ctx):
        if name not in self.contents[parent]:
            raise pyfuse3.FUSEError(errno.ENOENT)
        return self.attributes[self.contents[parent][name]]

    async def getattr(self, inode, ctx):
        return self.attributes[inode]

    async def opendir(self, inode, ctx):
        return inode

    async def readdir(self, inode, start, token):
        listing = self.listings[inode]
        for position in range(start, len(listing)):
            name, child = listing[position]
            if not pyfuse3.readdir_reply(token, name, self.attributes[child], position + 1):
                return

    async def open(self, inode, flags, ctx):
        return pyfuse3.FileInfo(inode)

    async def read(self, inode, offset, size):
        return self.contents[inode][offset : offset + size]

    async def release(self, inode):
        pass

    releasedir = release


if __name__ == "__main__":
    pyfuse3.init(FromMemory(Path(sys.argv[1])), sys.argv[2], {"ro"})
    trio.run(pyfuse3.main)
