"""Errors as numbers for the kernel, and as sentences for the log and `arrayfs why`."""

import errno
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass

from arrayfs.core.base import errors

log = logging.getLogger(__name__)

_ERRNOS: dict[type[Exception], int] = {
    errors.NotFound: errno.ENOENT,
    errors.BadRequest: errno.EINVAL,
    errors.Denied: errno.EACCES,
    errors.TimedOut: errno.ETIMEDOUT,
    errors.Changed: errno.ESTALE,
    errors.TooLarge: errno.EFBIG,
    errors.ReadOnly: errno.EROFS,
    errors.NoSpace: errno.ENOSPC,
    errors.Exists: errno.EEXIST,
    errors.NotEmpty: errno.ENOTEMPTY,
    errors.CannotMove: errno.EXDEV,
    errors.Unsupported: errno.EPERM,
}
_REMEMBERED = 1000
_RECENT = 20
_REPEAT_SECONDS = 10


def errno_of(error: Exception) -> int:
    return next((code for kind, code in _ERRNOS.items() if isinstance(error, kind)), errno.EIO)


def _clear_tracebacks(error: BaseException | None) -> None:
    """A traceback holds buffers, often in a reference cycle that is collected only much later."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


@dataclass(frozen=True)
class Failure:
    path: str
    """The path relative to the mount point."""
    errno: int
    sentence: str
    time: float
    span: range | None
    """The bytes that were requested, if it was a read that failed."""


class Failures:
    """The last failure of each path. It keeps no exception, whose frames would hold buffers."""

    def __init__(self) -> None:
        self.unresolved: OrderedDict[str, Failure] = OrderedDict()
        """Files whose last open or read failed."""
        self.unsaved: OrderedDict[str, Failure] = OrderedDict()
        """Files whose last write failed. A successful read does not clear these."""
        self.count = 0
        self._recent: OrderedDict[tuple[str, str], Failure] = OrderedDict()

    def record(
        self, path: str, error: Exception, *, of_file: bool = False, span: range | None = None
    ) -> Failure:
        failure = Failure(path, errno_of(error), errors.sentence_of(error), time.time(), span)
        if of_file:
            self.unresolved.pop(path, None)
            self.unresolved[path] = failure
            if len(self.unresolved) > _REMEMBERED:
                self.unresolved.popitem(last=False)
        self.count += failure.errno != errno.ENOENT
        # The kernel repeats a failed read, and programs look for missing names all the time.
        last = self._recent.get((path, failure.sentence))
        if failure.errno != errno.ENOENT and not (
            last and failure.time < last.time + _REPEAT_SECONDS
        ):
            unexpected = None if isinstance(error, errors.ArrayfsError) else error
            code = errno.errorcode[failure.errno]
            log.error("%s on /%s: %s", code, path, failure.sentence, exc_info=unexpected)
            self._recent.pop((path, failure.sentence), None)
            self._recent[path, failure.sentence] = failure
            if len(self._recent) > _RECENT:
                self._recent.popitem(last=False)
        _clear_tracebacks(error)
        return failure

    def record_unsaved(self, path: str, error: Exception) -> Failure:
        self.forget(path)
        failure = self.unsaved[path] = self.record(path, error)
        if len(self.unsaved) > _REMEMBERED:
            self.unsaved.popitem(last=False)
        return failure

    def forget(self, path: str) -> None:
        self.unsaved.pop(path, None)
        self.unresolved.pop(path, None)

    def recent(self) -> list[Failure]:
        return list(self._recent.values())
