"""How pyfuse3's tasks take turns at the kernel's requests.

On plain trio, each request costs two rounds of the event loop and a change of task, which is more
than most handlers do. Here a task goes on to the next request at once, and another takes over only
when a handler has to wait. pyfuse3 lets its `trio` be replaced; that is how it runs on asyncio.
"""

import select
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pyfuse3
import trio

_HANDLERS = 4096  # So many that requests stuck on the store leave room for cache hits.
_IDLE_HANDLERS = 64
_IN_A_ROW = 16  # Requests that may be taken before other tasks get to run.


class _ReceiveLock(trio.abc.Instrument):
    """The right to wait for a request. It is passed on only when its last holder has to block."""

    def __init__(self) -> None:
        self._taken = self._offered = False
        self._idle = trio.lowlevel.ParkingLot()
        self._pending = select.poll()
        self._descriptor = -1
        self._in_a_row = 0

    async def __aenter__(self) -> None:
        while self._taken:
            try:
                await self._idle.park()
            finally:
                self._offered = False
        self._taken = True

    async def __aexit__(self, *_: object) -> None:
        self._taken = False

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if not (self._taken or self._offered):
            self._offered = bool(self._idle.unpark())

    async def wait_readable(self, descriptor: int) -> None:
        if descriptor != self._descriptor:
            self._descriptor, self._pending = descriptor, select.poll()
            self._pending.register(descriptor, select.POLLIN)
        elif self._in_a_row < _IN_A_ROW and self._pending.poll(0):
            self._in_a_row += 1
            return
        self._in_a_row = 0
        await trio.lowlevel.wait_readable(descriptor)


_lock = _ReceiveLock()


@asynccontextmanager
async def _open_nursery() -> AsyncIterator[SimpleNamespace]:
    async def persist(loop: Callable[..., Awaitable[None]], *arguments: object) -> None:
        while True:
            with suppress(BlockingIOError):
                return await loop(*arguments)

    def start_soon(loop: Callable[..., Awaitable[None]], *arguments: object, name: str) -> None:
        nursery.start_soon(persist, loop, *arguments, name=name)

    trio.lowlevel.add_instrument(_lock)
    try:
        async with trio.open_nursery() as nursery:
            yield SimpleNamespace(start_soon=start_soon)
    finally:
        trio.lowlevel.remove_instrument(_lock)


async def serve_requests() -> None:
    """Run `pyfuse3.main` with this module's scheduling, until the file system is unmounted."""
    lowlevel = SimpleNamespace(**vars(trio.lowlevel) | {"wait_readable": _lock.wait_readable})
    ours = {"Lock": lambda: _lock, "open_nursery": _open_nursery, "lowlevel": lowlevel}
    vars(pyfuse3)["trio"] = SimpleNamespace(**vars(trio) | ours)
    await pyfuse3.main(min_tasks=_IDLE_HANDLERS, max_tasks=_HANDLERS)
