"""The answering end of a control socket."""

import array
import errno
import json
import logging
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import trio

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.base.limits import KiB
from arrayfs.core.base.tasks import task_group
from arrayfs.daemon.control.client import PROTOCOL, peer_ids
from arrayfs.daemon.settings import Settings

log = logging.getLogger(__name__)

_REQUEST_BYTES = 64 * KiB
_REQUEST_SECONDS = 5
_REPLY_SECONDS = 30
_CALLS_PER_USER = 32
_SO_PEERGROUPS = 59
_READ, _ENTER = 0o4, 0o1


@dataclass(frozen=True)
class Caller:
    """Who is asking. What they may know must agree with what the kernel lets them read."""

    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, connection: Any) -> Self:
        uid, gid = peer_ids(connection)
        others = array.array("I")
        with suppress(OSError):  # Python's getsockopt has room for only 256 groups.
            others.frombytes(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
        return cls(uid, frozenset([gid, *others]))

    def may_change(self, mounter: int) -> bool:
        return self.uid in (0, mounter)

    def may_read(self, mounter: int, mountpoint: str, settings: Settings) -> bool:
        if self.may_change(mounter):
            return True
        mode = 0o777 & ~settings.umask
        if not settings.allow_other or not self._has(
            _READ | _ENTER, mode, settings.uid, settings.gid
        ):
            return False
        try:
            above = map(os.stat, Path(mountpoint).parents)
            return all(self._has(_ENTER, s.st_mode, s.st_uid, s.st_gid) for s in above)
        except OSError:
            return False

    def _has(self, wanted: int, mode: int, uid: int, gid: int) -> bool:
        shift = 6 if self.uid == uid else 3 if gid in self.groups else 0
        return mode >> shift & wanted == wanted


@dataclass(frozen=True)
class Call:
    request: dict[str, Any]
    caller: Caller
    progress: dict[str, Any] = field(default_factory=dict)
    """What a command puts here is sent to the caller while it works."""


Command: TypeAlias = Callable[[Call], Awaitable[dict[str, Any]]]


async def listen(address: str) -> trio.socket.SocketType:
    """Wait until `address` is free: an earlier mount with this device number may be ending."""
    listening = trio.socket.socket(socket.AF_UNIX)
    try:
        while True:
            try:
                await listening.bind(address)
                listening.listen()
                return listening
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            await trio.sleep(0.05)
    except BaseException:
        listening.close()
        raise


async def serve_control(
    listening: trio.socket.SocketType,
    commands: Mapping[str, Command],
    check_access: Callable[[Call], str | None] = lambda _: None,
) -> None:
    """Run each call unless `check_access` gives a reason not to. Hanging up cancels a call."""
    calls: Counter[int] = Counter()

    async def reply_to(call: Call, stream: trio.SocketStream) -> dict[str, Any]:
        if call.request.get("protocol") != PROTOCOL or call.request.get("command") not in commands:
            return {"refused": "it is served by another version of arrayfs"}
        if reason := check_access(call):
            return {"refused": reason}
        sending = trio.Lock()
        async with task_group() as nursery:
            nursery.start_soon(_keep_alive, stream, call, sending)
            try:
                reply = await commands[call.request["command"]](call)
            except ArrayfsError as error:
                reply = {"failed": str(error)}
            async with sending:
                nursery.cancel_scope.cancel()
        return reply

    async def answer(stream: trio.SocketStream) -> None:
        caller = Caller.of(stream.socket)
        calls[caller.uid] += 1
        try:
            if calls[caller.uid] <= _CALLS_PER_USER:
                with trio.fail_after(_REQUEST_SECONDS):
                    request = await _receive(stream)
                await _send(stream, await reply_to(Call(request, caller), stream))
        except Exception as error:  # No caller may end the mount.
            log.debug("a control request failed: %r", error)
        finally:
            calls[caller.uid] -= 1

    await trio.serve_listeners(answer, [trio.SocketListener(listening)])


async def _receive(stream: trio.SocketStream) -> dict[str, Any]:
    line = b""
    while not line.endswith(b"\n") and len(line) < _REQUEST_BYTES:
        if not (more := await stream.receive_some()):
            break
        line += more
    return dict(json.loads(line))


async def _send(stream: trio.SocketStream, message: dict[str, Any]) -> None:
    with trio.fail_after(_REPLY_SECONDS):
        await stream.send_all(json.dumps(message).encode() + b"\n")


async def _keep_alive(stream: trio.SocketStream, call: Call, sending: trio.Lock) -> None:
    while True:
        await trio.sleep(0.25)
        async with sending:
            await _send(stream, {"progress": call.progress})
