"""Putting a small file in the kernel's page cache as it is opened, which saves all its reads.

The call waits for any page that a pending read has locked, and that read would wait for us. So it
is made only for an inode that nobody has had open, and without yielding to the event loop.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import pyfuse3

from arrayfs.core.runtime.buffers import Bytes


def fill(inode: int, parts: Sequence[Bytes]) -> None:
    """`parts` are the whole file. If this fails, the kernel reads as usual."""
    with suppress(OSError):
        offset, rest = 0, b""
        for data in parts:
            part = memoryview(data)
            # The kernel keeps only the pages that one call covers.
            if rest:
                taken = mmap.PAGESIZE - len(rest)
                rest, part = rest + part[:taken], part[taken:]
                if len(rest) < mmap.PAGESIZE:
                    continue
                offset = _store(inode, offset, rest)
            whole = len(part) - len(part) % mmap.PAGESIZE
            offset, rest = _store(inode, offset, part[:whole]), bytes(part[whole:])
        _store(inode, offset, rest)


def _store(inode: int, offset: int, data: Bytes) -> int:
    if data:
        pyfuse3.notify_store(pyfuse3.InodeT(inode), offset, data)  # type: ignore[arg-type]
    return offset + len(data)
