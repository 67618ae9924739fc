"""Starting a mount: checks that need no engine, and going into the background."""

import faulthandler
import gc
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from arrayfs.core.base.errors import ArrayfsError, BadRequest
from arrayfs.daemon import logs, mounts
from arrayfs.daemon.settings import Settings

log = logging.getLogger(__name__)


def mount(source: str, mountpoint: str, settings: Settings, timeout: float = math.inf) -> None:
    """Return once the mount is usable; with `foreground`, once it has ended."""
    mounts.clear_if_dead(mountpoint)
    mountpoint = check_mountpoint(mountpoint)
    check_fuse(settings)

    def serve(ready: Callable[[], None]) -> None:
        with importing_engine():
            from arrayfs.daemon.serve import Launcher, serve

        serve(source, mountpoint, settings, Launcher(ready, timeout))

    if settings.foreground:
        logs.log_as_service()
        if settings.log_file:
            logs.log_to_file(settings.log_file)
        serve(lambda: None)
        return
    # Forking comes before the engine is imported, so there are no threads yet.
    sys.stdout.flush()
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading, "rb") as pipe:
            verdict = pipe.read().decode(errors="replace")
        if verdict != "\n":
            os.waitpid(child, 0)
            raise BadRequest(verdict or f"the process for {mountpoint} ended before it had mounted")
        return
    os.close(reading)
    try:
        _serve_in_background(serve, settings.log_file or logs.default_log_file(mountpoint), writing)
    finally:
        os._exit(0)


def _serve_in_background(
    serve: Callable[[Callable[[], None]], None], log_file: str, pipe: int
) -> None:
    waited_for = True

    def detach() -> None:
        nonlocal waited_for
        os.setsid()
        os.chdir("/")
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        os.dup2(os.open(log_file, os.O_WRONLY | os.O_APPEND), 2)
        faulthandler.enable(2)
        waited_for = False
        with suppress(OSError):
            os.write(pipe, b"\n")
        os.close(pipe)

    try:
        logs.log_to_file(log_file)
        serve(detach)
    except Exception as error:
        expected = isinstance(error, ArrayfsError)
        if logging.getLogger().handlers:
            log.error("%s", error, exc_info=not expected)
        if waited_for:
            sentence = str(error) if expected else f"{error!r}; see {log_file}"
            os.write(pipe, sentence.encode(errors="backslashreplace"))


@contextmanager
def importing_engine() -> Iterator[None]:
    """Pause the garbage collector: imported objects live on, so scanning them only costs time."""
    gc.disable()
    try:
        prepare_engine()
        yield
    finally:
        gc.freeze()
        gc.enable()


def prepare_engine() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads we never use.
    try:
        import pyfuse3  # noqa: F401
    except ImportError as error:
        raise BadRequest(f"FUSE is missing: install the package fuse3 ({error})") from error


def check_mountpoint(path: str) -> str:
    if existing := mounts.mounted_at(path):
        raise BadRequest(f"{path} is already a mount of {existing.source}; unmount it first")
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise BadRequest(f"the mount point {path} {problem}")
    if os.getuid() and not os.access(path, os.W_OK):
        raise BadRequest(f"no permission to mount on {path}: it must be writable by you")
    return os.path.realpath(path)


def check_fuse(settings: Settings) -> None:
    if not os.path.exists("/dev/fuse"):
        raise BadRequest(
            "FUSE is missing: there is no /dev/fuse. Run `modprobe fuse`, or give a container "
            "`--device /dev/fuse --cap-add SYS_ADMIN`"
        )
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise BadRequest("no permission to use FUSE: /dev/fuse must be readable and writable")
    if not os.getuid():
        return
    if not mounts.fusermount():
        raise BadRequest("FUSE is missing: install the package fuse3, which has fusermount3")
    if settings.allow_other and not others_may_be_allowed():
        raise BadRequest("--allow-other needs the line user_allow_other in /etc/fuse.conf")


def others_may_be_allowed() -> bool:
    try:
        lines = Path("/etc/fuse.conf").read_text(errors="replace").splitlines()
    except OSError as error:  # If we cannot read the file, fusermount3 decides.
        return not os.getuid() or not isinstance(error, FileNotFoundError)
    return not os.getuid() or "user_allow_other" in map(str.strip, lines)
