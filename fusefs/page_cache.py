"""Helping the kernel's page cache: filling it with small files, and widening its readahead."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyfuse3

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.runtime.buffers import Bytes

_MAPPED = (".safetensors", ".bt", ".pt", ".pth", ".gguf")
_LARGE_BYTES = 64 * MiB
_WIDE_BYTES = 2 * MiB


def fill(inode: int, parts: Sequence[Bytes]) -> None:
    """Cache `parts`, the whole of a small file, as it is opened. This saves all its reads.

    The call waits for any page that a pending read has locked, and that read would wait for us. So
    make it only for an inode that nobody has had open, and without yielding to the event loop.
    If it fails, the kernel reads as usual.
    """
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


class ReadAhead:
    """Sets each file's readahead: at `open` the kernel copies the mount's, which root can change.

    Checkpoints are mapped and then read through, and the usual 128 KiB a request hold that back.
    For other files more would only make each random touch of a mapping fetch more.
    """

    def __init__(self, device: str) -> None:
        self._setting = Path(f"/sys/class/bdi/{device}/read_ahead_kb")
        self._usual: int | None = None
        """The original setting in KiB, or None unless it is raised now."""

    def prepare_for(self, name: str, size: int) -> None:
        """Call just before an `open` is answered. Without root it does nothing."""
        wide = size >= _LARGE_BYTES and name.endswith(_MAPPED)
        if wide == (self._usual is not None):
            return
        with suppress(OSError):
            if wide:
                usual = int(self._setting.read_text())
                self._setting.write_text(str(max(usual, _WIDE_BYTES // KiB)))
                self._usual = usual
            else:
                self._setting.write_text(str(self._usual))
                self._usual = None
