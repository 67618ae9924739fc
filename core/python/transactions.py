"""`arrayfs.transaction`."""

import os
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token
from typing import Any, Literal, Self, TypeVar, overload

import trio

from arrayfs.core import writing
from arrayfs.core.errors import BadRequest
from arrayfs.core.python import futures
from arrayfs.core.python.futures import Future

T = TypeVar("T")

_current: ContextVar["Transaction | None"] = ContextVar("transaction", default=None)


class Transaction:
    """Holds writes back until it commits. Make one with `arrayfs.transaction`."""

    def __init__(self, *, atomic: bool = False, repeatable_read: bool = False) -> None:
        self._held = writing.Transaction(atomic=atomic, repeatable_read=repeatable_read)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._last: trio.Event | None = None
        self._failure: BaseException | None = None
        self._ended = False
        self._entered: list[Token[Transaction | None]] = []

    @overload
    def commit(self, *, wait: Literal[True] = True) -> None: ...
    @overload
    def commit(self, *, wait: Literal[False]) -> Future[None]: ...
    def commit(self, *, wait: bool = True) -> Future[None] | None:
        """Store what it holds. If any of its writes has failed, nothing is stored."""

        async def commit() -> None:
            if self._failure:
                self._held.abort()
                raise BadRequest(
                    f"nothing was committed, since a write of the transaction failed: "
                    f"{self._failure!r}"
                ) from self._failure
            await self._held.commit()

        future = self._start(lambda: lambda _: commit(), ends=True)
        return futures.wait_for(future) if wait else future

    def abort(self) -> None:
        """Drop what it holds. Once it has ended, this does nothing."""

        async def abort(held: writing.Transaction) -> None:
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
            futures.wait_for(future)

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
        prepare: Callable[[], Callable[[writing.Transaction], Awaitable[T]]],
        size: int = 0,
        *,
        writes: bool = False,
        ends: bool = False,
    ) -> Future[T]:
        """Each step follows the writes that were asked for before it, waited for or not."""
        if self._process != os.getpid():
            raise BadRequest("the transaction belongs to the process that began it")
        done = trio.Event()

        def ordered() -> Callable[[], Awaitable[T]]:
            work = prepare()
            with self._lock:
                if self._ended:
                    raise BadRequest("the transaction has ended")
                self._ended, before = ends, self._last
                self._last = done if writes else before

            async def run() -> T:
                try:
                    if before is not None:
                        await before.wait()
                    return await work(self._held)
                except BaseException as error:
                    self._failure = self._failure or (error if writes else None)
                    raise
                finally:
                    done.set()

            return run

        return futures.start_writing(ordered, size) if writes or ends else futures.start(ordered())


def transaction(*, atomic: bool = False, repeatable_read: bool = False) -> Transaction:
    """In its `with` block, this thread's or task's reads and writes are part of it.

    Leaving the block commits, and an exception aborts. With `repeatable_read`, the commit raises
    `Changed` if a chunk that was read has changed. A commit is atomic for each chunk or shard;
    with `atomic`, one that involves several is refused before anything is written.
    """
    return Transaction(atomic=atomic, repeatable_read=repeatable_read)


def ambient() -> Transaction | None:
    """That of the `with` block around the caller."""
    found = _current.get()
    return None if found is None or (found._ended and not found._entered) else found
