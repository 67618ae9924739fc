"""The bridge from asynchronous reads to parsers that block, such as zipfile and pyarrow."""

import io
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from arrayfs.core.runtime.buffers import Bytes

T = TypeVar("T")
Read = Callable[[int, int], Awaitable[Bytes]]
"""Takes an offset and a size."""

_THREADS = 16
_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("parser threads", None)


class BlockingFile(io.RawIOBase):
    """A seekable file whose reads run on the event loop. Use it from any other thread.

    A thread that `run_parser` did not start must give the loop's `token`.
    """

    def __init__(self, size: int, read: Read, token: trio.lowlevel.TrioToken | None = None) -> None:
        self._size, self._read, self._token = size, read, token
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._position, self._size)[whence]
        if offset < 0:
            raise OSError("it points before the start of the file")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        if (size := left if size < 0 else min(size, left)) <= 0:
            return b""
        data = trio.from_thread.run(self._read, self._position, size, trio_token=self._token)
        self._position += len(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


async def run_parser(parse: Callable[[BlockingFile], T], size: int, read: Read) -> T:
    """Run `parse` in a thread of the bridge's own. Cancelling takes effect at its next read.

    A parser waits for reads, which need the decoding workers, so it must never occupy one.
    """
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := trio.CapacityLimiter(_THREADS))
    return await trio.to_thread.run_sync(parse, BlockingFile(size, read), limiter=limiter)
