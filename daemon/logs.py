"""Where the log goes."""

import logging
import logging.handlers
import os
from io import TextIOWrapper
from pathlib import Path
from urllib.parse import quote

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import MiB
from arrayfs.daemon.terminal import printable

_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.DEBUG: 7}


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _JournalFormatter(_Formatter):
    """The journal adds the time, and takes the priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 6)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


class _PrivateFile(logging.handlers.RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        return open(self.baseFilename, "a", encoding="utf-8", opener=opener)


def state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(f"{state}/arrayfs")


def default_log_file(mountpoint: str) -> str:
    name = quote(os.fsencode(mountpoint.strip("/").replace("/", "-")))[-200:]
    return f"{state_folder()}/{name}.log"


def log_warnings() -> None:
    """For a command that ends soon."""
    _install(logging.StreamHandler(), logging.WARNING, "arrayfs: %(message)s")


def log_as_service(subject: str = "") -> None:
    """Log to stderr, in the journal's way if that is where it leads."""
    message = f"{subject.replace('%', '%%')}: %(message)s" if subject else "%(message)s"
    stderr = os.fstat(2)
    if os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}":
        _install(logging.StreamHandler(), logging.INFO, message, _JournalFormatter)
    else:
        _install(logging.StreamHandler(), logging.INFO, f"%(asctime)s %(levelname)s {message}")


def log_to_file(path: str) -> None:
    try:
        Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handler = _PrivateFile(path, maxBytes=10 * MiB, backupCount=1)
    except OSError as error:
        raise BadRequest(
            f"cannot write the log {path}: {error.strerror}; name another with --log-file"
        ) from error
    _install(handler, logging.INFO, "%(asctime)s %(levelname)s %(message)s")


def _install(
    handler: logging.Handler, level: int, format: str, kind: type[_Formatter] = _Formatter
) -> None:
    handler.setFormatter(kind(format))
    logging.getLogger().addHandler(handler)
    logging.getLogger("arrayfs").setLevel(level)
