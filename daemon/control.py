"""Asking a mount's process a question: one line of JSON each way on a Unix socket.

The socket is abstract and named after the mount's device, so it leaves no file behind. Anybody
could take such a name, so each end checks who the other is.
"""

import json
import socket
import struct
from typing import Any

from arrayfs.core.errors import Denied, StoreFailed
from arrayfs.daemon.mounts import Mount

PROTOCOL = 1
_CREDENTIALS = struct.Struct("iII")


def address_of(mount: Mount) -> str:
    return f"\0arrayfs/{mount.device}"


def peer_uid(connection: Any) -> int:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(packed)[1])


def ask(mount: Mount, request: dict[str, Any]) -> dict[str, Any]:
    """The process sends blank lines while it works, so a silence means that it is stuck."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(address_of(mount))
            if peer_uid(connection) not in (0, mount.owner):
                raise Denied(f"{mount.point}: another user holds this mount's control socket")
            connection.sendall(json.dumps({"protocol": PROTOCOL, **request}).encode() + b"\n")
            with connection.makefile("rb") as replies:
                reply: dict[str, Any] = json.loads(replies.read())
    except (OSError, ValueError) as error:
        raise StoreFailed(
            f"{mount.point}: the mount's process does not answer; if it has died, "
            "`arrayfs unmount` clears the mount point"
        ) from error
    if "refused" in reply:
        raise Denied(f"{mount.point}: {reply['refused']}")
    return reply
