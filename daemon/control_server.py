"""The mount's end of the control socket."""

import errno
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import trio

from arrayfs.core.limits import KiB
from arrayfs.core.tasks import task_group
from arrayfs.daemon.control import PROTOCOL, address_of, peer_uid
from arrayfs.daemon.mounts import Mount

log = logging.getLogger(__name__)

Command: TypeAlias = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

_REQUEST_BYTES = 64 * KiB
_REQUEST_SECONDS = 5


async def serve_control(
    mount: Mount,
    commands: Mapping[str, Command],
    public: bool,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Answer the mounter and root; if the mount is `public`, everybody."""

    async def answer(stream: trio.SocketStream) -> None:
        try:
            with trio.fail_after(_REQUEST_SECONDS):
                request = await _receive(stream)
            if not public and peer_uid(stream.socket) not in (0, os.getuid()):
                reply = {"refused": "only the user who mounted it may ask"}
            elif request.get("protocol") != PROTOCOL or request.get("command") not in commands:
                reply = {"refused": "it is served by another version of arrayfs"}
            else:
                async with task_group() as nursery:
                    nursery.start_soon(_keep_alive, stream)
                    reply = await commands[request["command"]](request)
                    nursery.cancel_scope.cancel()
            with trio.fail_after(_REQUEST_SECONDS):
                await stream.send_all(json.dumps(reply).encode())
        except Exception as error:  # No caller may end the mount.
            log.debug("a control request failed: %r", error)

    with trio.socket.socket(socket.AF_UNIX) as listening:
        while True:
            try:
                await listening.bind(address_of(mount))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            # The last mount with this device number may still be ending. We serve meanwhile.
            task_status.started()
            task_status = trio.TASK_STATUS_IGNORED
            await trio.sleep(0.1)
        listening.listen()
        task_status.started()
        await trio.serve_listeners(answer, [trio.SocketListener(listening)])


async def _receive(stream: trio.SocketStream) -> dict[str, Any]:
    line = b""
    while not line.endswith(b"\n") and len(line) < _REQUEST_BYTES:
        if not (more := await stream.receive_some()):
            break
        line += more
    return dict(json.loads(line))


async def _keep_alive(stream: trio.SocketStream) -> None:
    while True:
        await trio.sleep(2)
        await stream.send_all(b"\n")
