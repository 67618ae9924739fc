"""Two settings of the kernel's FUSE handshake that pyfuse3 does not offer.

By default the kernel sends one lookup at a time for a folder and 12 buffered reads for a mount, so
a few slow requests hold up everything behind them. Both are settled in the reply to its first
message. We let libfuse write that reply to a socket, amend it, and pass it on.
"""

import os
import socket
import stat
import struct
from contextlib import suppress

import trio

from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import task_group
from arrayfs.fusefs.session import serve_requests

_FUSE_DEVICE = os.makedev(10, 229)
_PARALLEL_DIROPS = 1 << 18
_BACKGROUND_READS = 1024  # For other users than root, the kernel caps it at max_user_bgreq.
# From <linux/fuse.h>: `flags` of fuse_init_in, and of fuse_init_out with the two fields after it.
_OFFERED, _OFFERED_AT = struct.Struct("I"), 52
_CHOSEN, _CHOSEN_AT = struct.Struct("IHH"), 28


async def shake_hands() -> None:
    """Call once, between `pyfuse3.init` and `serve_requests`."""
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
        # A reader that is killed withdraws its request, perhaps after we were told of it.
        # Waiting for another would stop the event loop, and with it every reply that is due.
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
