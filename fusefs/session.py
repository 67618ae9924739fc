"""The handshake with the kernel, and how pyfuse3's tasks take turns at its requests.

On plain trio, each request costs two rounds of the event loop and a change of task, which is more
than most handlers do. Here a task goes on to the next request at once, and another takes over only
when a handler has to wait. pyfuse3 lets its `trio` be replaced; that is how it runs on asyncio.
"""

import os
import select
import socket
import stat
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pyfuse3
import trio

from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import task_group

_HANDLERS = 4096  # So many that requests stuck on the store leave room for cache hits.
_IDLE_HANDLERS = 64
_IN_A_ROW = 16  # Requests that may be taken before other tasks get to run.
_FUSE_DEVICE = os.makedev(10, 229)
_PARALLEL_DIROPS = 1 << 18
_BACKGROUND_READS = 1024  # For other users than root, the kernel caps it at max_user_bgreq.
# From <linux/fuse.h>: `flags` of fuse_init_in, and of fuse_init_out with the two fields after it.
_OFFERED, _OFFERED_AT = struct.Struct("I"), 52
_CHOSEN, _CHOSEN_AT = struct.Struct("IHH"), 28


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


async def shake_hands() -> None:
    """Make two settings that pyfuse3 lacks. Call it between `pyfuse3.init` and `serve_requests`.

    By default the kernel sends one lookup at a time for a folder and 12 buffered reads for a mount,
    so a few slow requests hold up everything behind them. Both are settled in the reply to its
    first message. We let libfuse write that reply to a socket, amend it, and pass it on.
    """
    session = _session_descriptor()
    if session is None:
        return
    kernel = os.dup(session)
    ours, libfuses = trio.socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        request = os.read(kernel, 2 * MiB)
        os.dup2(libfuses.fileno(), session, inheritable=False)
        await ours.send(request)
        async with task_group() as nursery:
            nursery.start_soon(serve_requests)
            reply = bytearray(await ours.recv(4096))
            nursery.cancel_scope.cancel()
        if len(reply) >= _CHOSEN_AT + _CHOSEN.size:  # A shorter reply is an error.
            (offered,) = _OFFERED.unpack_from(request, _OFFERED_AT)
            flags = _CHOSEN.unpack_from(reply, _CHOSEN_AT)[0] | offered & _PARALLEL_DIROPS
            _CHOSEN.pack_into(
                reply, _CHOSEN_AT, flags, _BACKGROUND_READS, _BACKGROUND_READS * 3 // 4
            )
        os.write(kernel, reply)
        # A reader that is killed withdraws its request, perhaps after we were told of it. Waiting
        # for another would stop the event loop, and with it every reply that is due.
        os.set_blocking(kernel, False)
    finally:
        os.dup2(kernel, session, inheritable=False)
        os.close(kernel)
        ours.close()
        libfuses.close()


def _session_descriptor() -> int | None:
    """The descriptor of /dev/fuse. Unless there is exactly one, the handshake is left as it is."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISCHR(status.st_mode) and status.st_rdev == _FUSE_DEVICE:
                found.append(descriptor)
    return found[0] if len(found) == 1 else None
