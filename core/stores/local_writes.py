"""Replacing a file in a local folder: all or nothing, durably, and one process at a time."""

import errno
import fcntl
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.backend import Attempt, Transient
from arrayfs.core.stores.permissions import Permissions
from arrayfs.core.stores.uploads import Upload

TEMPORARY = ".arrayfs-tmp"
"""The prefix of the names of unfinished files."""

_UNSYNCED_BYTES = 64 * MiB  # We sync this often, so that no sync is slow enough to time out.
_CLOCK_SLACK_NS = 10 * 10**9

_locks: set[int] = set()
_locks_guard = threading.Lock()


def _close_inherited_locks() -> None:
    """A forked child would keep a lock held after its parent was killed."""
    while _locks:
        os.close(_locks.pop())
    _locks_guard.release()


os.register_at_fork(
    before=_locks_guard.acquire,
    after_in_parent=_locks_guard.release,
    after_in_child=_close_inherited_locks,
)


@contextmanager
def locked(*folders: int) -> Iterator[None]:
    """Shut out other writers of these open folders. The kernel unlocks if the process dies."""
    distinct = {os.fstat(folder)[stat.ST_INO : stat.ST_DEV + 1]: folder for folder in folders}
    held = []
    try:
        for _, folder in sorted(distinct.items()):  # A fixed order prevents deadlocks.
            with _locks_guard:
                held.append(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder))
                _locks.add(held[-1])
            fcntl.flock(held[-1], fcntl.LOCK_EX)
        yield
    finally:
        with _locks_guard:
            for descriptor in held:
                _locks.remove(descriptor)
                os.close(descriptor)


def set_permissions(descriptor: int, permissions: Permissions) -> None:
    """Set them as far as we are allowed to. A group that cannot be kept gains nothing."""
    for uid in permissions.uid, -1:
        with suppress(PermissionError):
            os.fchown(descriptor, uid, permissions.gid)
            break
    status = os.fstat(descriptor)
    mode = permissions.for_owners(permissions.uid, status.st_gid).mode
    if stat.S_ISDIR(status.st_mode):
        mode |= (status.st_mode | permissions.mode) & (stat.S_ISGID | stat.S_ISVTX)
    with suppress(PermissionError):
        os.fchmod(descriptor, mode)


def give_to_new(descriptor: int, permissions: Permissions, folder: int) -> None:
    """As on a disk, a folder with the setgid bit decides the group of what is made in it."""
    if (above := os.fstat(folder)).st_mode & stat.S_ISGID:
        permissions = permissions._replace(gid=above.st_gid)
    set_permissions(descriptor, permissions)


class PendingFile:
    """A new file in an open folder. Where the file system allows, it has no name until the end."""

    def __init__(self, folder: int, mode: int = 0o666) -> None:
        self._folder = folder
        self._name = ""
        try:
            self.descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            self._name = f"{TEMPORARY}-{os.urandom(8).hex()}"
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            self.descriptor = os.open(self._name, flags, mode, dir_fd=folder)

    def fill(self, body: Upload, attempt: Attempt) -> None:
        if body.permissions:
            give_to_new(self.descriptor, body.permissions, self._folder)
        unsynced = 0
        for piece in body.pieces():
            if attempt.abandoned:
                raise Transient("abandoned")
            rest = memoryview(piece)
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]
            unsynced += len(piece)
            if unsynced >= _UNSYNCED_BYTES:
                os.fdatasync(self.descriptor)
                unsynced = 0
            attempt.progress()
        os.fsync(self.descriptor)

    def publish(self, name: str, old: os.stat_result | None) -> os.stat_result:
        """Replace `old` as `name`. The caller locks the folder before and syncs it afterwards."""
        if old and stat.S_ISREG(old.st_mode):  # The mode of a dangling link is always 0777.
            set_permissions(self.descriptor, Permissions.of(old))
        self._stamp(old.st_mtime_ns if old else 0)
        if not self._name:
            # All writers use one name under the lock, so each clears a killed writer's leftover.
            with suppress(FileNotFoundError):
                os.unlink(TEMPORARY, dir_fd=self._folder)
            source = f"/proc/self/fd/{self.descriptor}"
            with suppress(FileExistsError):  # A new file is linked directly, with no temporary.
                os.link(source, name, dst_dir_fd=self._folder)
                return os.fstat(self.descriptor)
            os.link(source, TEMPORARY, dst_dir_fd=self._folder)
            self._name = TEMPORARY
        try:
            os.rename(self._name, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
            self._name = ""
        finally:
            self._unlink()
        return os.fstat(self.descriptor)

    def close(self) -> None:
        self._unlink()
        os.close(self.descriptor)

    def _unlink(self) -> None:
        if name := self._name:
            self._name = ""
            with suppress(OSError):
                os.unlink(name, dir_fd=self._folder)

    def _stamp(self, previous: int) -> None:
        """Give the file a later time than the one it replaces.

        Two inode numbers can take turns within one tick of the kernel's clock, which would bring
        an old generation back. The steps are for file systems that round times.
        """
        now = time.time_ns()
        if previous > now + _CLOCK_SLACK_NS:
            previous = 0
        for step in (1, 10**3, 10**6, 10**9, 2 * 10**9):
            stamp = max(now, previous + step)
            os.utime(self.descriptor, ns=(stamp, stamp))
            if os.fstat(self.descriptor).st_mtime_ns > previous:
                return
