"""The disk cache's folder and its index, which any number of processes share through SQLite.

    DIR/arrayfs-v1/index.sqlite     a row for each extent: a stretch of one version of an object
    DIR/arrayfs-v1/3f/127           the bytes of extent 127, and nothing else

A row is written before its file and deleted after it, so whatever a crash leaves behind is
counted, and is evicted in its turn. Another layout gets a folder with another number.
"""

import errno
import fcntl
import logging
import os
import shutil
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from arrayfs.core.base.errors import BadRequest

log = logging.getLogger(__name__)

FOLDER = "arrayfs-v1"
_SUBFOLDERS = 64
_LOCK_SECONDS = 2
_MISTAKES = (errno.ENOTDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.ENOENT)

# Nothing is synced: the checksums catch what a power cut loses, and a broken index is replaced.
_PRAGMAS = """
PRAGMA synchronous = OFF;
PRAGMA wal_autocheckpoint = 100;
PRAGMA journal_size_limit = 524288;
"""
_CREATE = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS extents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB, realm TEXT, start INTEGER, stop INTEGER,
    generation BLOB, size INTEGER, mtime_ns INTEGER, gzipped INTEGER,
    checksums BLOB, charged INTEGER, used REAL
);
CREATE INDEX IF NOT EXISTS by_place ON extents (name, realm, start);
CREATE INDEX IF NOT EXISTS by_use ON extents (used);
CREATE TABLE IF NOT EXISTS totals (charged INTEGER, capacity INTEGER);
INSERT INTO totals SELECT 0, NULL WHERE NOT EXISTS (SELECT * FROM totals);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON extents
    BEGIN UPDATE totals SET charged = charged + new.charged; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON extents
    BEGIN UPDATE totals SET charged = charged - old.charged; END;
PRAGMA user_version = 1;
COMMIT;
"""


def claim_folder(directory: str) -> str:
    """Make our folder in `directory`. A wrong path raises here; disk faults show later."""
    folder = os.path.join(directory, FOLDER)
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        status = os.lstat(folder)
        if not stat.S_ISDIR(status.st_mode):
            raise BadRequest(f"cannot use the cache {directory}: {folder} is not a folder")
        if status.st_uid != os.geteuid():
            raise BadRequest(
                f"cannot use the cache {directory}: it is private to the user {status.st_uid}; "
                "name another folder, or go through that user's mount"
            )
        if status.st_mode & 0o077:
            os.chmod(folder, 0o700)
    except OSError as error:
        if error.errno in _MISTAKES:
            cause = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise BadRequest(f"cannot use the cache {directory}: {cause}") from error
    return folder


class Index:
    """Blocking, and safe in any thread. The folder may be deleted at any time."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.folder = claim_folder(directory)
        self._path = os.path.join(self.folder, "index.sqlite")
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    @contextmanager
    def open(self, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
        """With `writing`, a transaction that shuts out the writers of other processes."""
        with self._lock:
            try:
                with self._connect() as connection:
                    if writing:
                        connection.execute("BEGIN IMMEDIATE")
                    yield connection
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    log.warning("the index of the cache %s is damaged; emptying it", self.directory)
                    self._remove_all()
                raise

    def path_of(self, extent: int) -> str:
        return f"{self.folder}/{extent % _SUBFOLDERS:02x}/{extent}"

    def usage(self) -> dict[str, Any]:
        with self.open() as index:
            used, capacity = index.execute("SELECT charged, capacity FROM totals").fetchone()
            objects = index.execute(
                "SELECT count(*) FROM (SELECT DISTINCT name, realm FROM extents)"
            ).fetchone()[0]
        return {"used_bytes": used, "size_bytes": capacity, "objects": objects}

    def clear(self) -> None:
        with self._lock:
            self._remove_all()

    def close(self) -> None:
        # A thread may be stuck on a failing disk.
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            self._disconnect()
            self._lock.release()

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileNotFoundError):
            if self._connection and os.stat(self._path).st_ino == self._inode:
                return self._connection
        self._disconnect()
        claim_folder(self.directory)
        # We create the file to set its mode. Closing an existing one would drop SQLite's locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        self._inode = os.stat(self._path).st_ino
        connection = sqlite3.connect(
            self._path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(_PRAGMAS)
            if not connection.execute("PRAGMA user_version").fetchone()[0]:
                with self._creating():
                    connection.executescript(_CREATE)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    @contextmanager
    def _creating(self) -> Iterator[None]:
        """SQLite does not wait for a process that changes the journal mode at the same moment."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _remove_all(self) -> None:
        self._disconnect()
        # The index goes last, and its log before it: a new index must not meet the old log.
        for name in sorted(os.listdir(self.folder), key=lambda name: (len(name) > 2, -len(name))):
            path = os.path.join(self.folder, name)
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(path)
