"""The buffer of a file being written. An inode owns it, since pages can arrive on any handle."""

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
    """A mutable `File`, held in a local spool file that is deleted at the last `close`."""

    def __init__(self, engine: Engine, name: str, size: int, spool_dir: str) -> None:
        self.name = name
        self.size = size
        self.mtime_ns = time.time_ns()
        self.writers = 0
        self.dirty = False
        """Whether it holds changes that are not in the store."""
        self.needs_commit = False
        """Whether it has changed since the last attempt to commit, successful or not."""
        self.unwritten = True
        """Whether no `write` has been made yet; creating and truncating do not count."""
        self.was_stored = False
        self.lock = trio.Lock()
        self._engine = engine
        self._spool = Spool(spool_dir)
        self._open_count = 0
        self._error: tuple[type[ArrayfsError], str] | None = None

    async def _read(self, span: range) -> Bytes:
        return await self._on_disk(len(span), self._spool.read, span.start, len(span))

    @abstractmethod
    async def _write(self, offset: int, data: bytes) -> None: ...

    @abstractmethod
    async def _resize(self, size: int) -> None: ...

    @abstractmethod
    async def _store(self) -> None: ...

    @property
    def unfinished(self) -> bool:
        """Whether more writes are expected, so that only the last `close` should commit it."""
        return self.unwritten

    @property
    def is_complete(self) -> bool:
        """Whether the spool holds the whole file, and so is worth keeping if a commit fails."""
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
                # Keep failing, or a writer that ignores the error would store a file with a hole.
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
        """Store the changes, and return whether there were any."""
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
        """Save the spool under a permanent name, and return a message that says where."""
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
        """Do nothing: the node stays valid for as long as its buffer has writers."""
