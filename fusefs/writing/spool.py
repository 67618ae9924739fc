"""Local files that hold what has been written until it is stored, and afterwards if that fails."""

import errno
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arrayfs.core.base.errors import ArrayfsError, NoSpace, StoreFailed, TooLarge
from arrayfs.core.runtime.buffers import Bytes

_KINDS: dict[int | None, type[ArrayfsError]] = {
    errno.ENOSPC: NoSpace,
    errno.EDQUOT: NoSpace,
    errno.EFBIG: TooLarge,
}


class Spool:
    """A temporary file. It has no name until `keep`, so that a killed mount leaves nothing."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._kept = ""
        with self._errors():
            try:
                self.descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
            except OSError:
                self.descriptor, name = tempfile.mkstemp(dir=folder)
                os.unlink(name)

    def read(self, offset: int, size: int) -> bytes:
        with self._errors():
            return os.pread(self.descriptor, size, offset)

    def write(self, offset: int, data: Bytes) -> None:
        rest = memoryview(data)
        with self._errors():
            while rest:
                count = os.pwrite(self.descriptor, rest, offset)
                rest, offset = rest[count:], offset + count

    def resize(self, size: int) -> None:
        with self._errors():
            os.ftruncate(self.descriptor, size)

    def map(self, size: int) -> mmap.mmap:
        with self._errors():
            return mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ)

    def keep(self, name: str) -> str:
        """Give the data a path that outlives the mount."""
        if self._kept and os.fstat(self.descriptor).st_nlink:
            return self._kept
        plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)[-100:]
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        path = self._kept or f"{self.folder}/unsaved-{stamp}-{plain}"
        source = f"/proc/self/fd/{self.descriptor}"
        with self._errors():
            os.fsync(self.descriptor)
            try:
                # Without a descriptor, Python links the link in /proc instead of following it.
                os.link(source, path, src_dir_fd=self.descriptor)
            except OSError:
                with open(source, "rb") as data, open(path, "wb", opener=_private) as copy:
                    shutil.copyfileobj(data, copy)
        self._kept = path
        return path

    def delete_kept(self) -> None:
        if self._kept:
            with suppress(OSError):
                os.unlink(self._kept)
            self._kept = ""

    def close(self) -> None:
        os.close(self.descriptor)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _KINDS.get(error.errno, StoreFailed)(
                f"cannot hold the written data in {self.folder}: {error.strerror}; "
                "--spool-dir names another folder"
            ) from error


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
