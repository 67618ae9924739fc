"""Asking the kernel to forget names.

The call waits for the folder's lock, which a request to us may hold, so it runs in a thread.
pyfuse3 has such a thread, but it works on through its queue after the mount has ended.

In a busy folder our thread gets the lock only once per request. So while its queue is long, a
request may add only one name to it: listings make no inodes, and lookups are slowed down.
"""

import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

import pyfuse3
import trio

from arrayfs.fusefs.inodes import Inode

_BEHIND = 2_000
_FAR_BEHIND = 10_000


class EntryInvalidator:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[Inode] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False

    @property
    def is_behind(self) -> bool:
        return self._waiting.qsize() > _BEHIND

    async def throttle(self) -> None:
        if self._waiting.qsize() > _FAR_BEHIND:
            await trio.sleep(0.001)

    def soon(self, inode: Inode) -> None:
        self._waiting.put(inode)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="invalidator", daemon=True)
            self._thread.start()

    async def now(self, inodes: Sequence[Inode]) -> None:
        await trio.to_thread.run_sync(self._evict, *inodes, abandon_on_cancel=True)

    def stop(self) -> None:
        """Call before `pyfuse3.close`."""
        self._stopped = True

    def _work(self) -> None:
        while not self._stopped:
            self._evict(self._waiting.get())

    def _evict(self, *inodes: Inode) -> None:
        for inode in inodes:
            if inode.parent and not self._stopped:
                name = pyfuse3.FileNameT(inode.name.encode(errors="surrogateescape"))
                with suppress(OSError):  # The kernel has forgotten it already.
                    pyfuse3.invalidate_entry(pyfuse3.InodeT(inode.parent.number), name)
