"""A store with a disk cache in front of it.

The cache is never trusted to say what is current. A read that is pinned to a generation needs no
request; any other asks the store whether the generation on disk still holds, unless this process
has heard so recently enough. Whatever goes wrong with the disk, the read goes to the store.
"""

import hashlib
import logging
import math
import sqlite3
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from arrayfs.core.base import limits, trace
from arrayfs.core.base.errors import Changed, NotFound, StoreFailed
from arrayfs.core.runtime.gate import Gate
from arrayfs.core.stores.backend import WHOLE, Backend, Change, ObjectInfo, Span, Unchanged
from arrayfs.core.stores.disk.extents import Address, Extents, Found, Version
from arrayfs.core.stores.store import Fetched, Store

T = TypeVar("T")
log = logging.getLogger(__name__)

_THREADS = 8
_PATIENCE_SECONDS = 10
_REST_SECONDS = 5
_WARNING_SECONDS = 60
_REMEMBERED_CONFIRMATIONS = 50_000


class DiskCachedStore(Store):
    def __init__(self, backend: Backend, timeout: float, directory: str, capacity: int) -> None:
        """Raises BadRequest if `directory` is no place for our cache."""
        super().__init__(backend, timeout)
        self.extents = Extents(directory, capacity)
        self.hit_bytes = 0
        self.errors = 0
        self.last_error = ""
        self._realm = hashlib.sha256(ascii(backend.realm).encode()).hexdigest()[:32]
        self._confirmed: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._turns = Gate(_THREADS)
        self._threads = trio.CapacityLimiter(_THREADS)  # Counts the stuck ones too.
        self._resting_until = {"read": -math.inf, "write": -math.inf}
        self._warned = -math.inf

    async def read(
        self,
        key: str,
        span: Span = WHOLE,
        *,
        pinned: ObjectInfo | None = None,
        unless: str = "",
        limit: int = limits.FILE_BYTES,
        since: float = math.inf,
    ) -> Fetched:
        if unless or (pinned and not pinned.generation):
            return await self._fetch(key, span, pinned, unless, limit)
        generation = pinned.generation if pinned else ""
        lookup = partial(self.extents.read, self._address(key), span, generation, limit)
        found = await self._on_disk("read", lookup)
        if found is None or (pinned and pinned.size != found.version.info.size):
            return await self._fetch(key, span, pinned, "", limit)
        info = pinned or found.version.info
        try:
            if found.missing:
                await self._complete(key, found, info)
            elif not pinned and not self._is_confirmed(key, info.generation, since):
                with suppress(Unchanged):
                    return await self._fetch(key, span, None, info.generation, limit)
        except Changed:
            if pinned:
                raise
            return await self._fetch(key, span, None, "", limit)
        self.hit_bytes += len(found.wanted) - len(found.missing)
        return Fetched(found.data, info, found.version.gzipped, from_disk=not found.missing)

    async def drop(self, key: str) -> None:
        """Remove the object `key` and all below it. Unlike a read, this fails with the disk."""
        try:
            drop = partial(self.extents.drop, self._address(key), below=True)
            await trio.to_thread.run_sync(drop, abandon_on_cancel=True)
        except (OSError, sqlite3.Error) as error:
            raise StoreFailed(f"cannot change the disk cache: {error}") from error

    def is_resting(self) -> bool:
        """Whether the disk has failed so recently that it is not being used."""
        return trio.current_time() < max(self._resting_until.values())

    async def resize(self, capacity: int) -> None:
        self.extents.capacity = capacity
        await self._on_disk("write", self.extents.trim)

    async def close(self) -> None:
        with trio.move_on_after(1, shield=True):
            await self._on_disk("write", self.extents.trim)
            await self._on_disk("read", self.extents.index.close)

    async def _apply(self, change: Change, folder: bool = False) -> None:
        try:
            await super()._apply(change, folder)
        finally:
            self._confirm(change.key, "", trio.current_time())
            if change.origin:
                self._confirm(change.origin[0], "", trio.current_time())

    async def _complete(self, key: str, found: Found, info: ObjectInfo) -> None:
        missing, start = found.missing, found.wanted.start
        rest = await self._fetch(key, Span(missing.start, missing.stop), info, "", len(missing))
        found.data[missing.start - start : missing.stop - start] = rest.data

    async def _fetch(
        self, key: str, span: Span, pinned: ObjectInfo | None, unless: str, limit: int
    ) -> Fetched:
        address, asked = self._address(key), trio.current_time()
        try:
            fetched = await super().read(key, span, pinned=pinned, unless=unless, limit=limit)
        except Unchanged:
            self._confirm(key, unless, asked)
            raise
        except NotFound:
            self._confirmed.pop(key, None)
            if unless:
                await self._on_disk("write", partial(self.extents.drop, address))
            raise
        info = fetched.info
        wanted = span.within(info.size)
        if info.generation and wanted and len(wanted) == len(fetched.data):
            if not pinned:
                self._confirm(key, info.generation, asked)
            version = Version(info, fetched.gzipped)
            write = partial(self.extents.write, address, version, wanted.start, fetched.data)
            await self._on_disk("write", write)
        return fetched

    def _address(self, key: str) -> Address:
        return Address(self.locate(key).encode(errors="surrogatepass"), self._realm)

    def _is_confirmed(self, key: str, generation: str, since: float) -> bool:
        known, when = self._confirmed.get(key, ("", -math.inf))
        return known == generation and when >= since

    def _confirm(self, key: str, generation: str, when: float) -> None:
        if when < self._confirmed.get(key, ("", when))[1]:
            return  # A read that a write has overtaken.
        self._confirmed[key] = generation, when
        self._confirmed.move_to_end(key)
        if len(self._confirmed) > _REMEMBERED_CONFIRMATIONS:
            self._confirmed.popitem(last=False)

    async def _on_disk(self, action: str, work: Callable[[], T]) -> T | None:
        """None if the disk fails or hangs. It is then left alone for a while."""
        async with self._turns.hold():
            if trio.current_time() < self._resting_until[action]:
                return None
            try:
                with trio.fail_after(_PATIENCE_SECONDS), trace.step(f"disk {action}"):
                    return await trio.to_thread.run_sync(
                        work, abandon_on_cancel=True, limiter=self._threads
                    )
            except trio.TooSlowError:
                self._failed(action, "it does not answer")
                until = trio.current_time() + 6 * _PATIENCE_SECONDS
                self._resting_until = dict.fromkeys(self._resting_until, until)
            except Exception as error:  # A damaged index can hold anything.
                self._failed(action, str(error))
        return None

    def _failed(self, action: str, cause: str) -> None:
        now = trio.current_time()
        self._resting_until[action] = now + _REST_SECONDS
        self.errors += 1
        self.last_error = f"cannot {action} the disk cache {self.extents.index.directory}: {cause}"
        if now >= self._warned + _WARNING_SECONDS:
            self._warned = now
            log.warning("%s; reads go to the store", self.last_error)
