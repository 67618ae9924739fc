"""Looking after the disk cache of one store, which the executor reads and fills (`native/disk`)."""

import logging
import math
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

import trio

from arrayfs.core.base import trace
from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.stores.backend import Backend
from arrayfs.core.stores.disk.index import TIMEOUT_SECONDS, open_disk

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60
_STEP = struct.Struct("3d")


class DiskStatus(NamedTuple):
    hit_bytes: int
    errors: int
    damaged: int
    used: int
    """The bytes that all processes had in the cache when this one last wrote."""
    capacity: int
    is_suspended: bool
    """Whether the disk has failed so recently that it is not being used."""
    failed_action: str
    failure: str


class DiskCache:
    def __init__(self, backend: Backend, directory: str, capacity: int) -> None:
        """Raises BadRequest if `directory` is no place for our cache."""
        self.directory = directory
        self.native = open_disk(directory, capacity, backend)
        self._encode = backend.encode_key
        self._reported_errors = 0
        self._warned = -math.inf

    def status(self) -> DiskStatus:
        return DiskStatus(*self.native.status())

    def last_error(self) -> str:
        status = self.status()
        return f"cannot {status.failed_action} the disk cache {self.directory}: {status.failure}"

    def forget(self, key: str) -> None:
        """Have the store confirm again which version `key` has, and that we may read it."""
        self.native.forget(self._encode(key))

    def report(self) -> None:
        """Add what native threads have done to the log and the trace."""
        errors, warnings, steps = self.native.take_news()
        for warning in warnings.split(b"\0")[:-1]:
            log.warning("%s", os.fsdecode(warning))
        if errors > self._reported_errors:
            self._reported_errors = errors
            if trio.current_time() >= self._warned + _WARNING_SECONDS:
                self._warned = trio.current_time()
                log.warning("%s; reads go to the store", self.last_error())
        if recorder := trace.recorder:
            for is_write, began, ended in _STEP.iter_unpack(steps):
                recorder.add("disk write" if is_write else "disk read", began, ended, {})

    async def drop(self, key: str) -> None:
        """Remove the object `key` and all below it. Unlike a read, this fails with the disk."""
        try:
            drop = self.native.drop_below
            await trio.to_thread.run_sync(drop, self._encode(key), abandon_on_cancel=True)
        except StoreFailed as error:
            raise StoreFailed(f"cannot change the disk cache: {error}") from error

    async def resize(self, capacity: int) -> None:
        self.native.set_capacity(capacity)
        await self.trim()

    async def trim(self) -> None:
        await self._on_disk(self.native.trim)

    async def close(self) -> None:
        with trio.move_on_after(1, shield=True):
            await self.trim()
            await self._on_disk(self.native.close)

    async def _on_disk(self, work: Callable[[], None]) -> None:
        with trio.move_on_after(TIMEOUT_SECONDS) as waiting:
            await trio.to_thread.run_sync(work, abandon_on_cancel=True)
        if waiting.cancelled_caught:
            self.native.note_silence()
        self.report()
