"""Work that goes on while its caller does something else."""

import concurrent.futures
import os
import threading
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from typing import Any, TypeVar

import trio

from arrayfs.core.api import blocking
from arrayfs.core.api.arrays import process_exit
from arrayfs.core.base.errors import BadRequest

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` that trio and asyncio can also await.

    Cancelling it, or a task that awaits it, cancels the work.
    """

    def __init__(self) -> None:
        super().__init__()
        self._runtime = blocking.runtime()

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_may_end()
        error = super().exception(timeout)
        _writes.mark_observed(self)
        return error

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    def _check_may_end(self) -> None:
        if not self.done():
            if self._runtime is not blocking.runtime():
                raise BadRequest("the future belongs to the process that was forked from")
            self._runtime.check_may_wait()

    async def _wait(self) -> T:
        self._check_may_end()
        try:
            if not self.done():
                await self._done_event().wait()
        finally:
            self.cancel()
        return self.result()

    def _done_event(self) -> Any:
        """An event of the caller's library, trio or asyncio, that is set when this is done."""
        event: Any
        call_soon: Callable[[Any], object]
        if trio.lowlevel.in_trio_task():
            event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
        else:
            import asyncio

            event, call_soon = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The caller's event loop has ended.
                call_soon(event.set)

        self.add_done_callback(wake)
        return event


def start(work: Callable[[], Awaitable[T]]) -> Future[T]:
    future: Future[T] = Future()
    blocking.runtime().submit(work, future)
    return future


def start_writing(prepare: Callable[[], Callable[[], Awaitable[T]]], size: int = 0) -> Future[T]:
    """`start` for work that must not be lost at exit. `prepare` copies `size` bytes for it.

    Where nothing would wait for the work later, it ends before this returns, and raises here.
    """
    future: Future[T] = Future()
    runtime, is_exiting = blocking.runtime(), process_exit.is_exiting()
    if runtime.may_wait() and (is_exiting or process_exit.is_pool_worker()):
        try:
            blocking.wait_for(runtime.submit(prepare(), future))
        except Exception as error:
            if is_exiting:  # Python ignores what an exit handler raises.
                process_exit.fail([f"a write at exit failed: {error}"])
            raise
        return future
    _writes.admit(future, size)
    try:
        runtime.submit(prepare(), future)
    except BaseException:
        future.cancel()
        raise
    return future


class _Writes:
    """Keeps the process alive until background writes end, and fails it for errors nobody saw.

    A thread does that rather than `atexit`, which the children of multiprocessing never run.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: dict[object, int] = {}
        self._bytes = 0
        self._unobserved: dict[object, str] = {}
        self._is_watched = False

    def admit(self, future: Future[Any], size: int) -> None:
        room = blocking.runtime().engine.budget // 2
        if size:
            blocking.runtime().check_may_wait()
        with self._changed:
            self._changed.wait_for(
                lambda: not size or not self._bytes or self._bytes + size <= room
            )
            if not self._is_watched:
                threading.Thread(target=self._watch, name="arrayfs writes", daemon=False).start()
                self._is_watched = True
            self._pending[future] = size
            self._bytes += size
            self._unobserved[future] = ""
        future.add_done_callback(self._finish)

    def mark_observed(self, future: Future[Any]) -> None:
        with self._changed:
            self._unobserved.pop(future, None)

    def _finish(self, future: concurrent.futures.Future[Any]) -> None:
        error = None if future.cancelled() else concurrent.futures.Future.exception(future)
        with self._changed:
            if self._unobserved.pop(future, None) is not None and error:
                self._unobserved[future] = str(error)
            self._bytes -= self._pending.pop(future)
            self._changed.notify_all()

    def _watch(self) -> None:
        process_exit.join_other_threads()  # Any of them may still ask for a result.
        with self._changed:
            self._changed.wait_for(lambda: not self._pending)
            causes = dict.fromkeys(self._unobserved.values())
            self._unobserved.clear()
            self._is_watched = False
        if causes:
            process_exit.fail([f"a write that nobody waited for failed: {each}" for each in causes])


def _reset_after_fork() -> None:
    global _writes
    _writes = _Writes()


_writes = _Writes()
os.register_at_fork(after_in_child=_reset_after_fork)
