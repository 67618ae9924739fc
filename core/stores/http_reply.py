"""One HTTP/1.1 exchange on a connection.

httptools parses it: `http.client` spends twice as long on the headers as all the rest of a request
takes. A body of stated length bypasses the parser, and goes straight into the caller's buffer.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import httptools

from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.base.limits import KiB
from arrayfs.core.stores.backend import Attempt, Transient
from arrayfs.core.stores.connections import Connection
from arrayfs.core.stores.uploads import Bytes

NETWORK_ERRORS = (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade)
_HEAD_BYTES = 256 * KiB
_DRAINED_BYTES = 64 * KiB
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_LINE_BREAK = re.compile(r"[\r\n\0]")


class Body(NamedTuple):
    """The body of a request. It can be sent only once."""

    size: int
    pieces: Iterable[Bytes]

    @classmethod
    def of(cls, data: bytes) -> "Body":
        return cls(len(data), [data])


class Headers:
    """Names are found in any case. Few are asked for, so only those are decoded."""

    def __init__(self, found: dict[bytes, bytes]) -> None:
        self._found = found

    def get(self, name: str, default: Any = None) -> Any:
        value = self._found.get(name.lower().encode())
        return default if value is None else value.decode("latin-1").strip()

    def items(self) -> Iterable[tuple[str, str]]:
        """All headers, with their names in lower case."""
        return [(name, self.get(name)) for name in map(bytes.decode, self._found)]


class _Parsed:
    """Collects what httptools parses, through its callbacks."""

    def __init__(self) -> None:
        self.reason = ""
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.complete = False

    def on_status(self, reason: bytes) -> None:
        self.reason = reason.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.complete = True


class Reply:
    """Sends a request and reads the head of its reply. Network failures are `Transient`."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        target: str,
        headers: Mapping[str, str],
        url: str,
        attempt: Attempt,
        body: Body | None = None,
    ) -> None:
        self.url = url
        """The URL that answered, after any redirects."""
        self._connection = connection
        self._note_received = attempt.note_received
        self._keeps_alive: bool = False
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
        if body:
            lines.append(f"Content-Length: {body.size}")
        if _LINE_BREAK.search("".join(lines)):
            raise StoreFailed("the server or a setting gave a header with a line break in it")
        try:
            connection.send("\r\n".join([*lines, "", ""]).encode("latin-1", "replace"))
            sent = body is None or self._send(body)
            attempt.await_reply(connection.is_readable)
            rest = self._read_head(b"")
            while self.status < 200:
                rest = self._read_head(rest)
            self._keeps_alive &= sent
            self.headers = Headers(self._parsed.headers)
            self._chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
            stated = None if self._chunked else self.headers.get("content-length")
            self.length = None if stated is None else int(stated)
            """The stated length of the body, even if this is the reply to a HEAD."""
            self._left = 0 if method == "HEAD" or self.status in (204, 304) else self.length
            if self._left is None and self._chunked:
                self._parser.feed_data(rest)
            else:
                self._parsed.body += rest
        except NETWORK_ERRORS as error:
            raise Transient(describe(error)) from error

    def _send(self, body: Body) -> bool:
        """False if the server has hung up, which it may do after an early refusal."""
        try:
            for piece in body.pieces:
                self._connection.send(piece)
        except (BrokenPipeError, ConnectionResetError):
            return False
        return True

    def _read_head(self, data: bytes) -> bytes:
        while not (end := _END_OF_HEAD.search(data)):
            more = self._connection.receive(16 * KiB)
            if not more or len(data) > _HEAD_BYTES:
                raise Transient("the server sent no HTTP reply")
            data += more
            self._note_received()
        self._parsed = _Parsed()
        self._parser = httptools.HttpResponseParser(self._parsed)
        self._parser.feed_data(data[: end.end()])
        self.status = self._parser.get_status_code()
        self.reason = self._parsed.reason
        closes = b"close" in self._parsed.headers.get(b"connection", b"").lower()
        self._keeps_alive = self._parser.get_http_version() == "1.1" and not closes
        return data[end.end() :]

    def readinto(self, buffer: memoryview) -> int:
        """Read whatever arrives soon. The count is 0 only at the proper end of the body."""
        if self._left is not None:
            buffer = buffer[: self._left]
        waiting = self._parsed.body
        try:
            while self._chunked and buffer and not (waiting or self._parsed.complete):
                if not (more := self._connection.receive(256 * KiB)):
                    raise Transient("the reply was cut off")
                self._parser.feed_data(more)
            if waiting or self._chunked or not buffer:
                count = min(len(waiting), len(buffer))
                buffer[:count] = waiting[:count]
                del waiting[:count]
            elif self._left is None:
                count = self._connection.receive_into(buffer)
            else:
                count = self._connection.gather(buffer)
        except NETWORK_ERRORS as error:
            raise Transient(f"the reply was cut off ({describe(error)})") from error
        self._note_received()
        if self._left:
            if buffer and not count:
                raise Transient("the reply was cut off")
            self._left -= count
        return count

    def read(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes."""
        body, scratch = bytearray(), memoryview(bytearray(_DRAINED_BYTES))
        while len(body) < limit and (count := self.readinto(scratch)):
            body += scratch[:count]
        return bytes(body[:limit])

    def finish(self) -> bool:
        """Read what little is left, and tell whether the connection can serve again."""
        if self._keeps_alive and self._left and self._left <= _DRAINED_BYTES:
            try:
                self.read(_DRAINED_BYTES)
            except Transient:
                return False
        ended = self._left == 0 or (self._chunked and self._parsed.complete)
        return self._keeps_alive and ended and not self._parsed.body


def describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
