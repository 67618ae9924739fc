"""`copy`: a progress bar on a terminal, and a line on what was stored."""

import math
import os
from contextlib import ExitStack

from rich.progress import Progress

from arrayfs.core.api import blocking
from arrayfs.core.api.arrays.constructors import stored_source
from arrayfs.core.api.arrays.sources import StoredSource
from arrayfs.core.api.copying.copy import Copy
from arrayfs.core.api.copying.destinations import CopyOptions, split_level
from arrayfs.core.api.copying.runners import Cluster, InProcess, cluster_at
from arrayfs.core.base.limits import human_size
from arrayfs.daemon.commands.progress import byte_progress
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.terminal import printable, warn


class _ProgressBar:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("", total=None)

    note = staticmethod(warn)

    def begin(self, total: int, done: int) -> None:
        if done:
            self.note(f"resuming at {done * 100 // total}%")
        self._progress.reset(self._bar, total=total, completed=done)

    def advance(self, size: int) -> None:
        self._progress.advance(self._bar, size)


def _place(url: str, settings: Settings) -> StoredSource:
    return stored_source(
        url,
        anonymous=settings.anonymous,
        endpoint=settings.endpoint,
        credentials=settings.credentials,
    )


def copy_array(
    source: tuple[str, Settings],
    destination: tuple[str, Settings],
    options: CopyOptions,
    overwrite: bool,
    scheduler: str | None,
) -> None:
    (url, level), settings = split_level(destination[0]), destination[1]
    os.environ[blocking.MEMORY_VARIABLE] = str(settings.memory)
    runtime = blocking.runtime()
    with ExitStack() as stack:
        runner: InProcess | Cluster = InProcess(runtime)
        if scheduler:
            runner = cluster = stack.enter_context(cluster_at(scheduler))
            if not cluster.threads:
                warn("the cluster has no workers yet; waiting")
        shown = _ProgressBar(stack.enter_context(byte_progress()))
        places = _place(*source), _place(url, settings)
        copy = Copy(runtime, *places, level, options, overwrite, runner, shown)
        array = runtime.run(copy.run)
    size = human_size(math.prod(array.shape) * array.dtype.itemsize)
    print(printable(f"{array.name}: {array.format}, {array.dtype} {array.shape}, {size}"))
