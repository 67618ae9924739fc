"""The disk cache in front of one store.

The cache is never trusted to say what is current, or who may read it: mounts with other credentials
share it. A read that is pinned to a generation needs no request once the store has served the
object to this mount. Any other asks the store whether the generation on disk still holds, unless
this mount has heard so recently enough. Whatever goes wrong with the disk, the read goes to the
store.
"""

import hashlib
import logging
import math
import sqlite3
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from arrayfs.core.base import trace
from arrayfs.core.base.errors import Changed, Denied, NotFound, StoreFailed
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.runtime.gate import Gate
from arrayfs.core.stores.backend import Backend, Change, Fetched, Span, Unchanged
from arrayfs.core.stores.disk.extents import Address, Extents, Version
from arrayfs.core.stores.reads import ReadRequest

T = TypeVar("T")
Downloader = Callable[[ReadRequest], Awaitable[Fetched]]
log = logging.getLogger(__name__)

_THREADS = 8
_TIMEOUT_SECONDS = 10
_SUSPEND_SECONDS = 5
_WARNING_SECONDS = 60
_REMEMBERED_CONFIRMATIONS = 50_000


class DiskCache:
    def __init__(self, backend: Backend, directory: str, capacity: int) -> None:
        """Raises BadRequest if `directory` is no place for our cache."""
        self._locate = backend.locate
        self.extents = Extents(directory, capacity)
        self.hit_bytes = 0
        self.errors = 0
        self.last_error = ""
        self._realm = hashlib.sha256(ascii(backend.realm).encode()).hexdigest()[:32]
        self._confirmed: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self._slots = Gate(_THREADS)
        self._threads = trio.CapacityLimiter(_THREADS)  # It also counts threads stuck on the disk.
        self._suspended_until = {"read": -math.inf, "write": -math.inf}
        self._warned = -math.inf

    async def read(
        self, request: ReadRequest, since: float, download: Downloader, context: ReadContext
    ) -> Fetched:
        """Read as `Store.read` does. `download` fetches what the disk lacks."""
        key, span, pinned, unless, limit = request
        fetch = partial(self._fetch, download, context)
        if unless or (pinned and not pinned.generation):
            return await fetch(request)
        generation = pinned.generation if pinned else ""
        lookup = partial(self.extents.read, self._address(key), span, generation, limit)
        found = await self._on_disk("read", lookup, context)
        if found is None or (pinned and pinned.size != found.version.info.size):
            return await fetch(request)
        info = pinned or found.version.info
        try:
            if missing := found.missing:
                rest = await fetch(
                    ReadRequest(key, Span(missing.start, missing.stop), info, "", len(missing))
                )
                found.data[missing.start - found.wanted.start :][: len(missing)] = rest.data
            elif pinned:
                await self._check_access(key, info.generation, fetch)
            elif not self._is_confirmed(key, info.generation, since):
                with suppress(Unchanged):
                    return await fetch(request._replace(unless=info.generation))
        except Changed:
            if pinned:
                raise
            return await fetch(request)
        self.hit_bytes += len(found.wanted) - len(found.missing)
        return Fetched(found.data, info, found.version.gzipped, from_disk=not found.missing)

    async def drop(self, key: str) -> None:
        """Remove the object `key` and all below it. Unlike a read, this fails with the disk."""
        try:
            drop = partial(self.extents.drop, self._address(key), below=True)
            await trio.to_thread.run_sync(drop, abandon_on_cancel=True)
        except (OSError, sqlite3.Error) as error:
            raise StoreFailed(f"cannot change the disk cache: {error}") from error

    def is_suspended(self) -> bool:
        """Whether the disk has failed so recently that it is not being used."""
        return trio.current_time() < max(self._suspended_until.values())

    async def resize(self, capacity: int) -> None:
        self.extents.capacity = capacity
        await self.trim()

    async def trim(self) -> None:
        await self._on_disk("write", self.extents.trim)

    async def close(self) -> None:
        with trio.move_on_after(1, shield=True):
            await self.trim()
            await self._on_disk("read", self.extents.index.close)

    def note_change(self, change: Change) -> None:
        """Have the store confirm the keys of `change` again, whether or not it was applied."""
        self._confirm(change.key, "", trio.current_time())
        if change.origin:
            self._confirm(change.origin[0], "", trio.current_time())

    async def _fetch(
        self, download: Downloader, context: ReadContext, request: ReadRequest
    ) -> Fetched:
        key, span, pinned, unless, _ = request
        address, asked = self._address(key), trio.current_time()
        try:
            fetched = await download(request)
        except Unchanged:
            self._confirm(key, unless, asked)
            raise
        except Denied:
            self._confirmed.pop(key, None)
            raise
        except NotFound:
            self._confirmed.pop(key, None)
            if unless:
                await self._on_disk("write", partial(self.extents.drop, address))
            raise
        info = fetched.info
        wanted = span.within(info.size)
        if info.generation and wanted and len(wanted) == len(fetched.data):
            # A pinned read proves that we may read the object, but not always that it is current.
            self._confirm(key, info.generation, -math.inf if pinned else asked)
            version = Version(info, fetched.gzipped)
            write = partial(self.extents.write, address, version, wanted.start, fetched.data)
            await self._on_disk("write", write, context)
        return fetched

    async def _check_access(self, key: str, generation: str, fetch: Downloader) -> None:
        """A listing gives the generation even to those who may not read the object."""
        if key in self._confirmed and self._confirmed[key][0]:
            return
        try:
            with suppress(Unchanged):
                await fetch(ReadRequest(key, Span(0, 1), None, generation, 1))
        except NotFound as error:
            raise Changed(f"{self._locate(key)}: deleted while it was open") from error

    def _address(self, key: str) -> Address:
        return Address(self._locate(key).encode(errors="surrogatepass"), self._realm)

    def _is_confirmed(self, key: str, generation: str, since: float) -> bool:
        known, when = self._confirmed.get(key, ("", -math.inf))
        return known == generation and when >= since

    def _confirm(self, key: str, generation: str, when: float) -> None:
        if when < self._confirmed.get(key, ("", when))[1]:
            return  # This read began before a later write, so what it saw may be stale.
        self._confirmed[key] = generation, when
        self._confirmed.move_to_end(key)
        if len(self._confirmed) > _REMEMBERED_CONFIRMATIONS:
            self._confirmed.popitem(last=False)

    async def _on_disk(
        self, action: str, work: Callable[[], T], context: ReadContext = FOREGROUND
    ) -> T | None:
        """Run `work` in a thread. If the disk fails or hangs, suspend its use and return None."""
        async with self._slots.hold(1, context):
            if trio.current_time() < self._suspended_until[action]:
                return None
            try:
                with trio.fail_after(_TIMEOUT_SECONDS), trace.step(f"disk {action}"):
                    return await trio.to_thread.run_sync(
                        work, abandon_on_cancel=True, limiter=self._threads
                    )
            except trio.TooSlowError:
                self._failed(action, "it does not answer")
                until = trio.current_time() + 6 * _TIMEOUT_SECONDS
                self._suspended_until = dict.fromkeys(self._suspended_until, until)
            except Exception as error:  # A damaged index can hold anything.
                self._failed(action, str(error))
        return None

    def _failed(self, action: str, cause: str) -> None:
        now = trio.current_time()
        self._suspended_until[action] = now + _SUSPEND_SECONDS
        self.errors += 1
        self.last_error = f"cannot {action} the disk cache {self.extents.index.directory}: {cause}"
        if now >= self._warned + _WARNING_SECONDS:
            self._warned = now
            log.warning("%s; reads go to the store", self.last_error)
