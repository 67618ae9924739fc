"""`arrayfs.transaction`."""

import os
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from typing import Any, Literal, Self, TypeVar, overload

import trio

from arrayfs.core.api.arrays.futures import Future, start, start_writing
from arrayfs.core.api.blocking import wait_for
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.writing.write import StoreTransaction

T = TypeVar("T")

_current: ContextVar["Transaction | None"] = ContextVar("transaction", default=None)


class Transaction:
    """Holds writes back until it commits. Make one with `arrayfs.transaction`."""

    def __init__(self, *, atomic: bool = False, repeatable_read: bool = False) -> None:
        self._held = StoreTransaction(atomic=atomic, repeatable_read=repeatable_read)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._last: list[trio.Event] = []
        """The last write, and the reads that may still be under way."""
        self._last_write: list[trio.Event] = []
        self._failure: BaseException | None = None
        self._ended = False
        self._entered: list[Token[Transaction | None]] = []

    @overload
    def commit(self, *, wait: Literal[True] = True) -> None: ...
    @overload
    def commit(self, *, wait: Literal[False]) -> Future[None]: ...
    def commit(self, *, wait: bool = True) -> Future[None] | None:
        """Store what it holds. If any of its writes has failed, nothing is stored."""

        async def commit(held: StoreTransaction) -> None:
            if self._failure:
                raise BadRequest(
                    f"nothing was committed, since a write of the transaction failed: "
                    f"{self._failure!r}"
                ) from self._failure
            await held.commit()

        future = self._start(lambda: commit, ends=True)
        return wait_for(future) if wait else future

    def abort(self) -> None:
        """Drop what it holds. Once it has ended, this does nothing."""

        async def abort(held: StoreTransaction) -> None:
            held.abort()

        if not self._ended and self._process == os.getpid():
            self._start(lambda: abort, ends=True)

    def __enter__(self) -> Self:
        if (outer := _current.get()) and not outer._ended:
            raise BadRequest("transactions do not nest")
        self._entered.append(_current.set(self))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if future := self._leave(failed=kind is not None):
            wait_for(future)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if future := self._leave(failed=kind is not None):
            await future

    def __reduce__(self) -> Any:
        raise TypeError("a transaction belongs to its process, and cannot be pickled")

    def _leave(self, failed: bool) -> Future[None] | None:
        _current.reset(self._entered.pop())
        if failed:
            self.abort()
        return None if self._ended or failed else self.commit(wait=False)

    def _start(
        self,
        prepare: Callable[[], Callable[[StoreTransaction], Awaitable[T]]],
        size: int = 0,
        *,
        writes: bool = False,
        ends: bool = False,
    ) -> Future[T]:
        """Start a step, which waits for all earlier ones. Only reads may overlap each other."""
        if self._process != os.getpid():
            raise BadRequest("the transaction belongs to the process that began it")
        done = trio.Event()

        def ordered() -> Callable[[], Awaitable[T]]:
            work = prepare()
            with self._lock:
                if self._ended:
                    raise BadRequest("the transaction has ended")
                self._ended = ends
                if writes or ends:
                    before, self._last, self._last_write = self._last, [done], [done]
                else:
                    before = self._last_write
                    self._last = [*(each for each in self._last if not each.is_set()), done]

            async def run() -> T:
                try:
                    for event in before:
                        await event.wait()
                    return await work(self._held)
                except BaseException as error:
                    self._failure = self._failure or (error if writes else None)
                    raise
                finally:
                    done.set()
                    if ends:
                        self._held.abort()

            return run

        return start_writing(ordered, size) if writes or ends else start(ordered())


def transaction(*, atomic: bool = False, repeatable_read: bool = False) -> Transaction:
    """In its `with` block, this thread's or task's reads and writes are part of it.

    Leaving the block commits, and an exception aborts. With `repeatable_read`, the commit raises
    `Changed` if a chunk that was read has changed. A commit is atomic for each chunk or shard;
    with `atomic`, one that involves several is refused before anything is written.
    """
    return Transaction(atomic=atomic, repeatable_read=repeatable_read)


def current() -> Transaction | None:
    """The transaction of the `with` block around the caller, if there is one."""
    found = _current.get()
    return None if found is None or (found._ended and not found._entered) else found
