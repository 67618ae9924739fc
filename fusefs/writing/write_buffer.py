"""A file that is open for writing. It belongs to an inode, as pages can arrive on any handle."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import trio

from arrayfs.core.base.errors import ArrayfsError, StoreFailed, sentence_of
from arrayfs.core.io.file import File
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine
from arrayfs.fusefs.writing.spool import Spool

T = TypeVar("T")


class WriteBuffer(File):
    """Unlike other files it changes. The spool goes when its last user has closed it."""

    def __init__(self, engine: Engine, name: str, size: int, spool_dir: str) -> None:
        self.name = name
        self.size = size
        self.mtime_ns = time.time_ns()
        self.writers = 0
        self.dirty = False
        """It holds something that the store does not."""
        self.needs_commit = False
        """It has changed since the last try at storing it, of which its writer was told."""
        self.unwritten = True
        """No byte has been written to it."""
        self.was_stored = False
        self.lock = trio.Lock()
        self._engine = engine
        self._spool = Spool(spool_dir)
        self._open_count = 0
        self._error: tuple[type[ArrayfsError], str] | None = None

    @abstractmethod
    async def _read(self, span: range) -> Bytes: ...

    @abstractmethod
    async def _write(self, offset: int, data: bytes) -> None: ...

    @abstractmethod
    async def _resize(self, size: int) -> None: ...

    @abstractmethod
    async def _store(self) -> None: ...

    @property
    def unfinished(self) -> bool:
        """Whether it had better wait for the last `close` to be stored."""
        return self.unwritten

    @property
    def is_complete(self) -> bool:
        """Whether the spool is a file worth keeping."""
        return True

    async def read(self, offset: int, size: int) -> Bytes:
        async with self.lock:
            span = range(self.size)[offset : offset + size]
            return await self._read(span) if span else b""

    async def write(self, offset: int, data: bytes) -> None:
        async with self.lock:
            self.unwritten = False
            self.touch()
            self._check()
            try:
                await self._write(offset, data)
            except ArrayfsError as error:
                # Or a writer that missed the error would have a file with a hole stored.
                self._error = type(error), f"{error}; nothing was stored"
                self._check()

    async def resize(self, size: int) -> None:
        async with self.lock:
            if size != self.size:
                await self._resize(size)
                self.touch()

    def touch(self) -> None:
        self.dirty = self.needs_commit = True
        self.mtime_ns = time.time_ns()

    async def commit(self) -> bool:
        """Whether there was anything to store."""
        async with self.lock:
            return await self._commit()

    async def _commit(self) -> bool:
        if not self.dirty:
            return False
        self.needs_commit = False
        self._check()
        try:
            await self._store()
        except trio.Cancelled:
            self.needs_commit = True
            raise
        except Exception as error:
            if not self.is_complete or self.unwritten:
                raise
            kind = type(error) if isinstance(error, ArrayfsError) else StoreFailed
            kept = await trio.to_thread.run_sync(self.keep)
            raise kind(f"{sentence_of(error)}; {kept}") from error
        self._note_stored()
        return True

    def _note_stored(self) -> None:
        self.dirty = self.needs_commit = False
        self.was_stored = True
        self._spool.delete_kept()

    def keep(self) -> str:
        """Save the spool, and say where."""
        try:
            return f"what was written is kept in {self._spool.keep(self.name.rpartition('/')[2])}"
        except ArrayfsError as error:
            return f"what was written is lost: {error}"

    async def open(self) -> File:
        self._open_count += 1
        return self

    def close(self) -> None:
        self._open_count -= 1
        if not self._open_count:
            self._release()

    def _release(self) -> None:
        self._spool.close()

    def _check(self) -> None:
        if self._error:
            raise self._error[0](self._error[1])

    async def _on_disk(self, size: int, work: Callable[..., T], *arguments: object) -> T:
        return await self._engine.compute(partial(work, *arguments), size)


class BufferNode(FileNode):
    __slots__ = ("buffer",)

    def __init__(self, buffer: WriteBuffer) -> None:
        self.buffer = buffer

    @property
    def expires(self) -> float:
        return math.inf if self.buffer.writers else -math.inf

    @property
    def mtime_ns(self) -> int:
        return self.buffer.mtime_ns

    @property
    def size(self) -> int:
        return self.buffer.size

    @property
    def version(self) -> Hashable:
        return self.buffer

    def file(self) -> File:
        return self.buffer

    def expire(self) -> None:
        """It lasts as long as it has writers."""
