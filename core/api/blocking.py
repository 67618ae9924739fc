"""The engine for callers that block: one for the process, on a trio thread of its own.

It starts at first use. A forked child starts its own, and must not touch what its parent opened,
so whoever keeps something from the engine also keeps its `Runtime`, and compares.
"""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakValueDictionary, finalize

import trio

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.tasks import task_group
from arrayfs.core.io.bucket import Bucket
from arrayfs.core.io.connect import connect
from arrayfs.core.namespace import registry
from arrayfs.core.runtime.budget import default_memory, parse_memory
from arrayfs.core.runtime.engine import Engine, open_engine
from arrayfs.core.stores.sources import Access, open_backend

if TYPE_CHECKING:
    from arrayfs.core.stores.disk.cache import DiskCache

T = TypeVar("T")

MEMORY_VARIABLE = "ARRAYFS_MEMORY"
_TTL_SECONDS = 60
_TIMEOUT_SECONDS = 60
_RECENT_BUCKETS = 32

logging.getLogger("arrayfs").addHandler(logging.NullHandler())


class Runtime:
    def __init__(self, engine: Engine, nursery: trio.Nursery) -> None:
        self.engine = engine
        self._nursery = nursery
        self._thread = threading.get_ident()
        self.token = trio.lowlevel.current_trio_token()
        self._pid = os.getpid()
        self._buckets: WeakValueDictionary[Hashable, Bucket] = WeakValueDictionary()
        self._recent: OrderedDict[Bucket, None] = OrderedDict()

    def bucket(self, source: str, access: Access, cache_dir: str | None = None) -> Bucket:
        """The same one for all callers, who so share its caches. Call it on the trio thread.

        It is closed once nobody holds it and many others have been asked for since.
        """
        if (bucket := self._buckets.get(key := (source, access, cache_dir))) is None:
            bucket = self._buckets[key] = connect(
                self.engine,
                open_backend(source, access),
                ttl=_TTL_SECONDS,
                timeout=_TIMEOUT_SECONDS,
                markers=registry.folder_markers,
                cache_dir=cache_dir,
            )
            if disk := bucket.store.disk:
                finalize(bucket.store, self._close_soon, disk).atexit = False
                self.engine.start_background(disk.trim)
        self._recent[bucket] = None
        self._recent.move_to_end(bucket)
        if len(self._recent) > _RECENT_BUCKETS:
            self._recent.popitem(last=False)
        return bucket

    def _close_soon(self, disk: "DiskCache") -> None:
        """The garbage collector calls this, on any thread and under any lock."""
        if os.getpid() == self._pid:
            self.token.run_sync_soon(self.engine.start_background, disk.close)

    def trusted_since(self, ttl: float) -> float:
        """What is cached from before then is older than `ttl`, or than a write of this process.

        Each bucket forgets what is written through it, but two may reach the same object.
        """
        return max(trio.current_time() - ttl, self.engine.last_write)

    def submit(self, work: Callable[[], Awaitable[T]], into: Future[T] | None = None) -> Future[T]:
        """Start `work` on the trio thread. Cancelling the future cancels it."""
        future: Future[T] = into or Future()
        scope = trio.CancelScope()

        async def serve() -> None:
            with scope, suppress(InvalidStateError):
                try:
                    result = await work()
                except Exception as error:
                    future.set_exception(_picklable(error))
                else:
                    future.set_result(result)

        def stop_if_cancelled(done: Future[T]) -> None:
            # Naming `future` here would make a cycle, which keeps the result after its last use.
            if done.cancelled():
                self.token.run_sync_soon(scope.cancel)

        future.add_done_callback(stop_if_cancelled)
        self.token.run_sync_soon(self._nursery.start_soon, serve)
        return future

    def may_wait(self) -> bool:
        return threading.get_ident() != self._thread

    def check_may_wait(self) -> None:
        if not self.may_wait():
            raise BadRequest("the callback of a future must not wait for arrayfs, which runs it")

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Wait for `work`, from any other thread. Ctrl-C cancels it."""
        self.check_may_wait()
        return wait_for(self.submit(work))


def wait_for(future: Future[T]) -> T:
    """Ctrl-C cancels the work."""
    try:
        return future.result()
    finally:
        future.cancel()


def _picklable(error: Exception) -> Exception:
    """Without trio's cancellations as its context: Dask pickles all that led to an error."""
    links: list[BaseException] = [error]
    for link in links:
        context = link.__context__
        if isinstance(context, BaseExceptionGroup | trio.Cancelled):
            link.__context__ = None
        links += [each for each in {link.__cause__, link.__context__} if each and each not in links]
    return error


_lock = threading.Lock()
_current: Runtime | None = None
_inherited: list[object] = []


def memory_budget() -> int:
    if not (text := os.environ.get(MEMORY_VARIABLE)):
        return default_memory()
    try:
        return parse_memory(text)
    except ValueError as error:
        raise BadRequest(f"bad {MEMORY_VARIABLE} {text!r}: {error}") from error


def runtime() -> Runtime:
    """The runtime of this process, which starts at the first call."""
    global _current
    with _lock:
        _current = _current or _start(memory_budget())
        return _current


def _start(budget: int) -> Runtime:
    started: Future[Runtime] = Future()

    async def serve() -> None:
        async with open_engine(budget) as engine, task_group() as nursery:
            started.set_result(Runtime(engine, nursery))
            await trio.sleep_forever()

    def main() -> None:
        try:
            trio.run(serve)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    threading.Thread(target=main, name="arrayfs engine", daemon=True).start()
    return started.result()


def _leave_to_parent() -> None:
    global _current, _lock
    if _current:
        _inherited.append(_current)  # Finalizing it would act on the parent's connections.
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_leave_to_parent)
