"""Ending the work of callers who have been killed.

The kernel waits for our answer even then, and pyfuse3 does not pass on its word that they are gone.
"""

import errno
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyfuse3
import trio

from arrayfs.core.runtime.engine import Engine

_CHECK_SECONDS = 0.25
_PENDING = re.compile(rb"^SigPnd:\s*([0-9a-f]+)", re.MULTILINE)


def is_dying(pid: int) -> bool:
    """The kernel turns every fatal signal into a SIGKILL for each thread."""
    with suppress(OSError):  # We may not be allowed to see it.
        status = Path(f"/proc/{pid}/status").read_bytes()
        pending = _PENDING.search(status)
        return b"\nState:\tZ" in status or bool(
            pending and int(pending[1], 16) >> signal.SIGKILL - 1 & 1
        )
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class Callers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: dict[trio.CancelScope, int] = {}
        self._is_watching = False

    @contextmanager
    def serving(self, pid: int, on_death: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Cancel the block, and raise EINTR, if that thread dies. 0 stands for an unknown one."""
        if not pid:
            yield
            return
        if not self._is_watching:
            self._is_watching = True
            self._engine.start_background(self._watch)
        with trio.CancelScope() as scope:
            self._waiting[scope] = pid
            try:
                yield
            finally:
                del self._waiting[scope]
        if scope.cancelled_caught:
            on_death()
            raise pyfuse3.FUSEError(errno.EINTR)

    async def _watch(self) -> None:
        while True:
            earlier = set(self._waiting)
            await trio.sleep(_CHECK_SECONDS)
            if not self._waiting:
                self._is_watching = False
                return
            slow = {scope: self._waiting[scope] for scope in earlier & self._waiting.keys()}
            dead = set(filter(is_dying, set(slow.values())))
            for scope, pid in slow.items():
                if pid in dead:
                    scope.cancel()
