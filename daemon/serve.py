"""The life of a mount's process: connect, mount, serve until unmounted or signalled."""

import ctypes
import errno
import gc
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyfuse3
import trio

from arrayfs.core.errors import BadRequest
from arrayfs.core.limits import MiB, human_size
from arrayfs.core.stores.sources import local_path
from arrayfs.core.tasks import task_group
from arrayfs.daemon import mounts
from arrayfs.daemon.control_server import serve_control
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.source import open_tree
from arrayfs.fusefs.diagnosis import diagnose
from arrayfs.fusefs.failures import Failures
from arrayfs.fusefs.handshake import shake_hands
from arrayfs.fusefs.nodes import Directory
from arrayfs.fusefs.operations import Operations, Owner

log = logging.getLogger(__name__)

_HANDLERS = 4096  # So many that requests stuck on the store leave room for cache hits.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def serve(source: str, mountpoint: str, settings: Settings, ready: Callable[[], None]) -> None:
    _check_apart(source, mountpoint, settings.cache_dir)
    _tune_malloc()
    gc.freeze()
    trio.run(_serve, source, mountpoint, settings, ready)


async def _serve(
    source: str, mountpoint: str, settings: Settings, ready: Callable[[], None]
) -> None:
    async with open_tree(source, settings) as tree:
        url = tree.bucket.store.locate("")
        if not await tree.bucket.check():
            log.warning("%s is empty", url)
        root, failures = tree.root(), Failures()
        operations = Operations(root, failures, Owner(settings.uid, settings.gid, settings.umask))
        commands = {"why": partial(_why, root, failures)}
        public = settings.allow_other and not settings.umask & 0o555
        with (
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
            _mounted(operations, url, mountpoint, settings) as mount,
        ):
            await shake_hands()
            async with task_group() as nursery:
                nursery.start_soon(_answer_kernel, nursery.cancel_scope)
                await nursery.start(serve_control, mount, commands, public)
                log.info("mounted %s on %s with %s", url, mountpoint, human_size(settings.memory))
                ready()
                log.info("ending on %s", signal.Signals(await anext(signals)).name)
                nursery.cancel_scope.cancel()
    log.info("unmounted %s", mountpoint)


async def _answer_kernel(serving: trio.CancelScope) -> None:
    await pyfuse3.main(max_tasks=_HANDLERS)
    serving.cancel()


async def _why(root: Directory, failures: Failures, request: dict[str, Any]) -> dict[str, Any]:
    if request["names"]:
        return {"sentence": await diagnose(root, failures, request["names"])}
    recent = [
        {"time": f.time, "path": f.path, "errno": errno.errorcode[f.errno], "sentence": f.sentence}
        for f in failures.recent()
    ]
    return {"recent": recent}


@contextmanager
def _mounted(
    operations: Operations, url: str, mountpoint: str, settings: Settings
) -> Iterator[mounts.Mount]:
    name = url.replace("\\", "\\\\").replace(",", "\\,")
    options = {"ro", "nosuid", "nodev", "default_permissions"}
    options |= {f"fsname={name}", f"subtype={mounts.SUBTYPE}"}
    if settings.allow_other:
        options.add("allow_other")
    try:
        pyfuse3.init(operations, mountpoint, options)
    except RuntimeError as error:
        raise BadRequest(f"FUSE refused to mount on {mountpoint}") from error
    try:
        yield mounts.list_mounts()[mountpoint]
    finally:
        pyfuse3.close()


def _check_apart(source: str, mountpoint: str, cache_dir: str | None) -> None:
    """A mount that could reach itself would wait for itself."""
    if cache_dir and Path(os.path.realpath(cache_dir)).is_relative_to(mountpoint):
        raise BadRequest(f"the cache {cache_dir} is inside the mount point {mountpoint}")
    if (path := local_path(source)) is None:
        return
    root = Path(os.path.realpath(path))
    if Path(mountpoint).is_relative_to(root):
        raise BadRequest(f"the mount point {mountpoint} is inside the source {root}")
    if root.is_relative_to(mountpoint):
        raise BadRequest(f"the source {root} is inside the mount point {mountpoint}")


def _tune_malloc() -> None:
    """glibc gives each thread a heap that stays as large as it once was; we have many threads."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 2)
        mallopt(_M_MMAP_THRESHOLD, 4 * MiB)
        mallopt(_M_TRIM_THRESHOLD, 16 * MiB)
