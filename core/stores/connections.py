"""Connections, plain or TLS, on which one call gathers much of a body.

Python's own sockets take the GIL twice for each packet, and for each 16 KiB of TLS. With a hundred
replies arriving, those changes of thread cost more than receiving and decrypting do.
"""

import ctypes
import functools
import select
import socket
import ssl
import struct
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

from arrayfs.core.native import address_in, read_tls
from arrayfs.core.stores.uploads import Bytes

T = TypeVar("T")

_GATHERING_SECONDS = 0.04  # Well below the silence that counts as a stall.
_RECORD_BYTES = 16 << 10
_LONGEST_WAIT = 2e6  # In milliseconds, it must fit 31 bits.
Addresses: TypeAlias = tuple[int, int, int, int]
"""The addresses of the connection's `SSL` structure and of the three `_FUNCTIONS`."""

_FUNCTIONS = ("SSL_read_ex", "SSL_get_error", "ERR_clear_error")
_Fields = ctypes.c_size_t * 3  # CPython's `PySSLSocket` begins: socket, `SSL`, context.


class Connection:
    """For one thread at a time, except `hang_up` and `is_readable`. Failures are OSError."""

    def __init__(self, connected: socket.socket) -> None:
        """The connection keeps the timeout that `connected` has."""
        self._socket = connected
        self._timeout = min(connected.gettimeout() or _LONGEST_WAIT, _LONGEST_WAIT)

    def send(self, data: Bytes) -> None:
        self._socket.sendall(data)

    def receive(self, most: int) -> bytes:
        """Return the first bytes that arrive, or none if the peer has closed the connection."""
        return self._with_timeout(self._socket.recv, most)

    def receive_into(self, buffer: memoryview) -> int:
        return self._with_timeout(self._socket.recv_into, buffer)

    def gather(self, buffer: memoryview) -> int:
        """Like `receive_into`, but wait briefly for more. Enough bytes to fill it must be due."""
        return self.receive_into(buffer)

    def is_readable(self, within: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(within * 1000))

    def hang_up(self) -> None:
        # A TLS socket's own `shutdown` would free state that another thread is still using.
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _with_timeout(self, receive: Callable[..., T], *arguments: object) -> T:
        while True:
            try:
                return receive(*arguments)
            except BlockingIOError:
                if not self.is_readable(self._timeout):
                    raise TimeoutError("timed out") from None


class _Plain(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected)
        connected.settimeout(None)  # The kernel enforces the timeouts instead.
        waits = {socket.SO_RCVTIMEO: _GATHERING_SECONDS, socket.SO_SNDTIMEO: self._timeout}
        for option, seconds in waits.items():
            value = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
            connected.setsockopt(socket.SOL_SOCKET, option, value)

    def gather(self, buffer: memoryview) -> int:
        return self._with_timeout(self._socket.recv_into, buffer, 0, socket.MSG_WAITALL)


class _Tls(Connection):
    def __init__(self, connected: ssl.SSLSocket, addresses: Addresses) -> None:
        super().__init__(connected)
        self._addresses = addresses
        self._is_broken = False

    def gather(self, buffer: memoryview) -> int:
        count = 0
        if not self._is_broken and (descriptor := self._socket.fileno()) >= 0:
            count, self._is_broken = read_tls(
                buffer, descriptor, round(_GATHERING_SECONDS * 1000), self._addresses
            )
        if self._is_broken and not count:
            raise ConnectionError("the TLS connection has ended or is damaged")
        return count or self.receive_into(buffer)


class NestedTls(Connection):
    """TLS to a server inside TLS to a proxy. Python cannot wrap one socket twice."""

    def __init__(self, tunnel: socket.socket, context: ssl.SSLContext, host: str) -> None:
        super().__init__(tunnel)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._drive(self._tls.do_handshake)

    def send(self, data: Bytes) -> None:
        self._drive(self._tls.write, data)

    def receive(self, most: int) -> bytes:
        try:
            return self._drive(self._tls.read, most)
        except ssl.SSLEOFError:  # Many servers hang up without ending TLS, which sockets allow too.
            return b""

    def receive_into(self, buffer: memoryview) -> int:
        data = self.receive(min(len(buffer), _RECORD_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def _drive(self, step: Callable[..., T], *arguments: object) -> T:
        """Carry records to and from the proxy until `step` can finish."""
        while True:
            with suppress(ssl.SSLWantReadError):
                result = step(*arguments)
                self._flush()
                return result
            self._flush()
            if records := super().receive(_RECORD_BYTES):
                self._incoming.write(records)
            else:
                self._incoming.write_eof()

    def _flush(self) -> None:
        if self._outgoing.pending:
            super().send(self._outgoing.read())


def as_connection(connected: socket.socket) -> Connection:
    """`connected` has a timeout, and has shaken hands if it is for TLS."""
    if not isinstance(connected, ssl.SSLSocket):
        return _Plain(connected)
    addresses = addresses_for(connected)
    return _Tls(connected, addresses) if addresses else Connection(connected)


def addresses_for(connected: ssl.SSLSocket) -> Addresses | None:
    """Find the OpenSSL connection behind a socket, so that C can read many TLS records at once.

    Python has no interface for this, so unless everything is exactly as expected the result is
    None, and the socket is read in the usual way. The addresses are valid until it is closed.
    """
    inner = getattr(connected, "_sslobj", None)
    if not (functions := _functions()) or type(inner).__name__ != "_SSLSocket":
        return None
    if type(inner).__basicsize__ < object.__basicsize__ + ctypes.sizeof(_Fields):
        return None
    before, session, after = _Fields.from_address(id(inner) + object.__basicsize__)
    expected = id(weakref.ref(connected)), id(connected.context)
    return (session, *functions) if session and (before, after) == expected else None


@functools.cache
def _functions() -> tuple[int, int, int] | None:
    # We look in the `_ssl` module's own file, to be sure to get the OpenSSL that it uses.
    path = getattr(sys.modules["_ssl"], "__file__", None)
    if sys.implementation.name != "cpython" or not path:
        return None
    read, explain, clear = (address_in(path, name) for name in _FUNCTIONS)
    return (read, explain, clear) if read and explain and clear else None
