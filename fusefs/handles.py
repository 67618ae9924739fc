"""The state of open files and directories, with what must be remembered about failed reads."""

import mmap
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import trio

from arrayfs.core.base.errors import ArrayfsError, Changed, Damaged, Denied, NotFound, StoreFailed
from arrayfs.core.io.file import File
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.fusefs.failures import Failure, Failures

_KERNEL_RETRY_SECONDS = 0.5
_Entry = tuple[str, Node | None]


class RecordedError(Exception):
    """An error that `Failures` has recorded already, so that only its errno is left to report."""

    def __init__(self, failure: Failure) -> None:
        self.errno = failure.errno


@dataclass(slots=True)
class Handle:
    path: str
    node: FileNode
    failures: Failures
    on_change: Callable[[], None]
    direct: bool = False
    """Whether reads bypass the page cache, so that none is the kernel's readahead."""
    _file: File | None = None
    _damaged: Sequence[range] = ()
    _refused: Sequence[tuple[Failure, float]] = ()

    async def open(self) -> None:
        earlier = self.failures.unresolved.get(self.path)
        span = earlier.span if earlier else None
        try:
            self._file = await self.node.file().open()
            if span and self._file.hides_errors:
                await self._file.read(span.start, len(span))
                span = None
        except Exception as error:
            self.close()
            raise RecordedError(self._record(error, span)) from error
        if earlier and not span:
            self.failures.unresolved.pop(self.path, None)

    def cached_parts(self) -> list[Bytes] | None:
        assert self._file is not None
        if parts := self._file.hand_over():
            self.failures.unresolved.pop(self.path, None)
        return parts

    async def read(self, offset: int, size: int) -> Bytes:
        assert self._file is not None
        for failure, until in self._refused:
            if failure.span and offset in failure.span and trio.current_time() < until:
                raise RecordedError(failure)
        try:
            data = await self._file.read(offset, size)
            # The kernel would take a short reply for the end of the file, or pad it with zeros.
            if len(data) < min(size, self._file.size - offset):
                raise StoreFailed(f"{self._file.name}: a read at byte {offset} came back short")
        except Exception as error:
            span = range(offset, offset + size)
            # The kernel tries again at once, a page at a time. That is how the pages beside a
            # damaged chunk get read, but after a timeout it would only multiply the wait.
            if isinstance(error, Damaged | Denied):
                # The program sees the error only once that second try has failed too.
                again = any(offset in earlier for earlier in self._damaged)
                failure = self._record(error, span, again or self.direct or size <= mmap.PAGESIZE)
                self._damaged = [*self._damaged[-15:], span]
            else:
                failure = self._record(error, span)
                until = trio.current_time() + _KERNEL_RETRY_SECONDS
                self._refused = [*self._refused[-15:], (failure, until)]
            raise RecordedError(failure) from error
        earlier = self.failures.unresolved.get(self.path)
        if earlier and earlier.span and offset <= earlier.span.start < offset + size:
            del self.failures.unresolved[self.path]
        return data

    async def switch(self, path: str, node: FileNode) -> None:
        """Read from `node` from now on, if it can be opened."""
        with suppress(ArrayfsError):
            file = await node.file().open()
            if self._file:  # The handle may have been closed meanwhile.
                self.path, self.node = path, node
                self._file, file = file, self._file
            file.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _record(self, error: Exception, span: range | None, reported: bool = True) -> Failure:
        if isinstance(error, Changed):
            self.node.expire()
            self.on_change()
        elif isinstance(error, NotFound):  # The name exists; it is its data that is gone.
            error = Damaged(str(error))
        return self.failures.record(self.path, error, of_file=reported, span=span)


class Listing:
    """Gives entries by position in bounded memory. Seeking back past one reply lists again."""

    def __init__(self, directory: Callable[[], Awaitable[Directory]]) -> None:
        self._directory = directory
        self._source: AsyncGenerator[_Entry] | None = None
        self._kept: deque[_Entry] = deque()
        self._first = 0

    async def seek(self, position: int) -> None:
        """The kernel has taken everything before `position`; it may ask for the rest again."""
        if position < self._first or (position == 0 and self._kept):
            await self.close()
        while self._first < position and await self.at(self._first):
            self._kept.popleft()
            self._first += 1

    async def at(self, position: int) -> _Entry | None:
        """The entry at `position`, or None past the end."""
        try:
            if self._source is None:
                self._source = (await self._directory()).entries()
            while position >= self._first + len(self._kept):
                entry = await anext(self._source, None)
                if entry is None:
                    return None
                self._kept.append(entry)
        except Exception:
            await self.close()  # A generator that has raised would next look like the end.
            raise
        return self._kept[position - self._first]

    async def close(self) -> None:
        source, self._source, self._first = self._source, None, 0
        self._kept.clear()
        if source:
            await source.aclose()
