"""Opening and reading files, with what must be remembered about their failures."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyfuse3
import trio

from arrayfs.core.base.errors import ArrayfsError, Changed, Damaged, Denied, NotFound, StoreFailed
from arrayfs.core.io.file import File
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.fusefs.failures import Failure, Failures

_KERNEL_RETRY_SECONDS = 0.5


@dataclass(slots=True)
class Handle:
    """An open file. It records each error in `failures`, and raises it as a FUSEError."""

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
            raise pyfuse3.FUSEError(self._record(error, span).errno) from error
        if earlier and not span:
            self.failures.unresolved.pop(self.path, None)

    def cached_parts(self) -> list[Bytes] | None:
        assert self._file is not None
        if parts := self._file.take_cached():
            self.failures.unresolved.pop(self.path, None)
        return parts

    async def read(self, offset: int, size: int) -> Bytes:
        assert self._file is not None
        for failure, until in self._refused:
            if failure.span and offset in failure.span and trio.current_time() < until:
                raise pyfuse3.FUSEError(failure.errno)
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
            raise pyfuse3.FUSEError(failure.errno) from error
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
