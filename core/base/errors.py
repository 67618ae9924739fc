"""What can go wrong, in the engine's words. Each message names the object and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class ArrayfsError(Exception):
    """Base of every error that arrayfs raises on purpose."""


class NotFound(ArrayfsError):
    """The store says that there is no such thing. Only this makes a chunk its fill value."""


class UnknownFormat(NotFound):
    """It is there, but has no inside."""


class BadRequest(ArrayfsError):
    """A view, source or setting that makes no sense."""


class Damaged(ArrayfsError):
    """Stored data that breaks its format's rules, or needs a feature that we lack."""


class StoreFailed(ArrayfsError):
    """The store keeps failing, or its answer cannot be used."""


class Denied(ArrayfsError):
    """The store refused, or there are no credentials to show it."""


class CannotList(Denied):
    """The store serves objects but no listings."""


class TimedOut(ArrayfsError):
    """A request went without progress for the whole timeout."""


class Changed(ArrayfsError):
    """The object is no longer at the generation that a read was pinned to, or a write expects."""


class ReadOnly(ArrayfsError):
    """The store, the mount or the view cannot be written."""


class Exists(ArrayfsError):
    """Something is already where a new thing was to be created."""


class NoSpace(StoreFailed):
    """A disk is full, or a quota is used up."""


class NotEmpty(ArrayfsError):
    """A folder that was to be removed or replaced holds something."""


class CannotMove(ArrayfsError):
    """The store cannot rename this in one step, so it must be copied."""


class Unsupported(ArrayfsError):
    """Something that file systems have and stores do not, such as links and owners."""


class Uncertain(StoreFailed):
    """A reply was lost, and the object no longer tells whether the write was applied."""


class TooLarge(ArrayfsError):
    """Past one of the limits in `limits.py`."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Name `subject` in the errors of parsing or decoding code, which sees only bytes."""
    try:
        yield
    except (Damaged, TooLarge) as error:
        raise type(error)(f"{subject}: {error}") from error


def brief(value: object, length: int = 80) -> str:
    """`value` quoted for a message: stored data can be huge, or hold control characters."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 3] + "..."


def sentence_of(error: Exception) -> str:
    if isinstance(error, ArrayfsError):
        return str(error)
    return f"internal error, with details in the log: {type(error).__name__}: {error}"
