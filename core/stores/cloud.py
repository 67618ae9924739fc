"""What an object store implements to be written: single attempts, as in `backend.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.stores.backend import Attempt, Backend, Expected, ObjectInfo, Upload
from arrayfs.core.stores.uploads import Bytes

HISTORY = "arrayfs-writes"
"""The name under which an object's metadata holds its `History`."""

_STEP_BYTES = 256 * KiB
_CREDITED_SENDS = 3


@dataclass(frozen=True, slots=True)
class Head:
    """An object with its metadata."""

    key: str
    info: ObjectInfo
    history: str
    labels: Mapping[str, object]
    """What else a copy should keep, in the backend's own terms."""


@dataclass(frozen=True, slots=True)
class Put:
    key: str
    source: Upload | Head
    """The bytes, or an object of the same store to copy."""
    expected: Expected
    history: str

    @property
    def size(self) -> int:
        return self.source.size if isinstance(self.source, Upload) else self.source.info.size


class Payload:
    """A span of a body, to be sent by one request and its retries."""

    def __init__(self, body: Upload, span: range) -> None:
        self.body = body
        self.span = span
        self._sends = 0

    def stream(self, attempt: Attempt, skip: int = 0) -> Iterator[Bytes]:
        # Sending for ever to a store that then fails must not count as progress for ever.
        self._sends += 1
        credited = self._sends <= _CREDITED_SENDS and len(self.span) > _STEP_BYTES
        for piece in self.body.pieces(self.span[skip:]):
            for start in range(0, len(piece), _STEP_BYTES):
                yield memoryview(piece)[start : start + _STEP_BYTES]
                if credited:
                    attempt.progress()


class Session(ABC):
    """One `Put` on its way. Nothing shows until `commit`. Every step may be tried again."""

    parts: Sequence[range] = ()
    """To be sent between `begin` and `commit`. With none, `commit` is the only step."""
    parts_at_once = 1

    def begin(self, attempt: Attempt) -> None:
        raise NotImplementedError

    def send(self, part: int, attempt: Attempt) -> None:
        raise NotImplementedError

    def abort(self, attempt: Attempt) -> None:
        raise NotImplementedError

    @abstractmethod
    def commit(self, attempt: Attempt) -> ObjectInfo:
        """Raises Changed or NotFound if the key does not hold what is expected."""


class CloudBackend(Backend):
    writable = True
    part_bytes = 16 * MiB
    """An object of more than two parts is uploaded in parts."""

    @abstractmethod
    def head(self, key: str, attempt: Attempt) -> Head:
        """Raise NotFound if there is no such object."""

    @abstractmethod
    def session(self, put: Put) -> Session:
        """It makes no request."""

    @abstractmethod
    def remove(self, key: str, expected: ObjectInfo, attempt: Attempt) -> None:
        """Raises Changed or NotFound if the key does not hold what is `expected`."""

    def stat(self, key: str, attempt: Attempt) -> ObjectInfo:
        return self.head(key, attempt).info


def split(size: int, part_bytes: int) -> list[range]:
    return [range(size)[start : start + part_bytes] for start in range(0, size, part_bytes)]
