"""The bytes of a write, read by range so that an attempt can be made again."""

import bisect
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.permissions import Permissions

Bytes = bytes | memoryview  # `runtime.buffers` has this too, but it imports NumPy.

_PIECE_BYTES = 1 * MiB


class Body(NamedTuple):
    """The body of a request. It can be sent only once."""

    size: int
    batches: Iterator[tuple[Bytes, ...]]
    """The pieces that are handed to libcurl at once. Each batch is made when the last has gone."""
    is_progress: bool = False
    """Whether sending some of it counts as progress of the attempt."""

    @classmethod
    def of(cls, data: bytes) -> "Body":
        return cls(len(data), iter([(data,)]))


class Upload(ABC):
    """A body of known size. It must not change while it is being written."""

    size: int
    permissions: Permissions | None = None
    """For a local file or folder that is new. One that is replaced keeps its own."""

    @abstractmethod
    def read(self, offset: int, size: int) -> Bytes:
        """From 1 to `size` bytes at `offset`. It may block, and is called from several threads."""

    def pieces(self, span: range | None = None) -> Iterator[Bytes]:
        position, stop = (0, self.size) if span is None else (span.start, span.stop)
        while position < stop:
            piece = self.read(position, min(_PIECE_BYTES, stop - position))
            if not len(piece):
                raise StoreFailed(f"the data to write ends at byte {position} of {self.size}")
            position += len(piece)
            yield piece

    def batches(self, span: range) -> Iterator[tuple[Bytes, ...]]:
        """The pieces of `span`, as many at a time as cost no memory to hold."""
        return ((piece,) for piece in self.pieces(span))


class FileUpload(Upload):
    """The first `size` bytes of an open file, or all of it. The caller closes the file."""

    def __init__(self, descriptor: int, size: int | None = None) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size if size is None else size

    def read(self, offset: int, size: int) -> Bytes:
        try:
            return os.pread(self._descriptor, size, offset)
        except OSError as error:
            raise StoreFailed(f"cannot read the data to write: {error.strerror}") from error


class _Buffers(Upload):
    def __init__(self, buffers: Sequence[Bytes]) -> None:
        self._views = [memoryview(buffer).cast("B") for buffer in buffers if len(buffer)]
        self._starts = list(itertools.accumulate(map(len, self._views), initial=0))
        self.size = self._starts[-1]

    def read(self, offset: int, size: int) -> Bytes:
        index = bisect.bisect_right(self._starts, offset) - 1
        return self._views[index][offset - self._starts[index] :][:size]

    def batches(self, span: range) -> Iterator[tuple[Bytes, ...]]:
        yield tuple(self.pieces(span))


Data = Bytes | Sequence[Bytes] | Upload


def as_upload(data: Data) -> Upload:
    if isinstance(data, Upload):
        return data
    return _Buffers([data] if isinstance(data, bytes | bytearray | memoryview) else data)
