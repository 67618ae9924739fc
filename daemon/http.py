"""The HTTP/1.1 server of the viewer and of the metrics, built on h11.

It never logs a request's path, because the viewer's paths hold its secret token.
"""

import json
import logging
import math
import re
import socket
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeAlias
from urllib.parse import parse_qsl, unquote

import h11
import trio

from arrayfs.core.base.errors import ArrayfsError, BadRequest, brief
from arrayfs.core.base.limits import KiB
from arrayfs.core.base.tasks import task_group
from arrayfs.core.stores.uploads import Bytes

log = logging.getLogger(__name__)

Handler: TypeAlias = Callable[["Request"], Awaitable["Reply"]]

TEXT = "text/plain; charset=utf-8"
_IDLE_SECONDS = 30
_HEAD_BYTES = 16 * KiB
_SENT_BYTES = 256 * KiB  # h11 copies what it sends.


@dataclass(frozen=True)
class Request:
    method: str
    names: list[str]
    """The components of the path, decoded."""
    query: Mapping[str, str]
    headers: Mapping[str, str]
    """The names are in lower case."""
    until_sent: AsyncExitStack = field(default_factory=AsyncExitStack)
    """The server leaves it once the reply is sent, or given up."""

    def number(self, name: str, default: int, most: int = 1 << 63) -> int:
        text = self.query.get(name, str(default))
        if not re.fullmatch("[0-9]{1,19}", text) or int(text) > most:
            raise BadRequest(f"{name} must be a whole number from 0 to {most}, not {brief(text)}")
        return int(text)


@dataclass
class Reply:
    body: Bytes
    type: str = TEXT
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    rest: AsyncGenerator[Bytes] | None = None
    """The parts to stream after `body`. The server closes the generator."""


def json_reply(document: object) -> Reply:
    """The JSON is escaped to ASCII, since a name may hold bytes that are not UTF-8."""
    return Reply(json.dumps(document, allow_nan=False).encode(), "application/json")


def text_reply(text: str, status: int) -> Reply:
    return Reply(text.encode(errors="backslashreplace"), status=status)


async def serve(
    listening: socket.socket,
    handler: Handler,
    *,
    connections: int = sys.maxsize,
    seconds: float = math.inf,
    keep_alive: bool = True,
) -> None:
    """Serve so many `connections` at once, each for so many `seconds`. An error ends only one."""
    slots = trio.Semaphore(connections)

    async def serve_one(stream: trio.SocketStream) -> None:
        async with stream:
            try:
                with trio.move_on_after(seconds):
                    await _Connection(handler, stream).serve(keep_alive)
            except (trio.BrokenResourceError, trio.TooSlowError):
                pass
            except ArrayfsError as error:
                log.error("%s", error)
            except Exception:
                log.exception("a reply failed")
        slots.release()

    own = trio.socket.from_stdlib_socket(listening.dup())
    async with trio.SocketListener(own) as listener, task_group() as nursery:
        while True:
            await slots.acquire()
            try:
                nursery.start_soon(serve_one, await listener.accept())
            except OSError:  # The process is out of file descriptors for now.
                slots.release()
                await trio.sleep(0.1)


class _Connection:
    def __init__(self, handler: Handler, stream: trio.SocketStream) -> None:
        self._handler = handler
        self._stream = stream
        self._http = h11.Connection(h11.SERVER, _HEAD_BYTES)

    async def serve(self, keep_alive: bool) -> None:
        while request := await self._next_request():
            async with request.until_sent, task_group() as nursery:
                if keep_alive:  # A client with one request may shut its side and await the reply.
                    nursery.start_soon(self._cancel_on_hangup, nursery.cancel_scope)
                await self._answer(request, keep_alive)
                nursery.cancel_scope.cancel()
            if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            self._http.start_next_cycle()

    async def _answer(self, request: Request, keep_alive: bool) -> None:
        reply = await self._handler(request)
        reply.headers |= {} if keep_alive else {"Connection": "close"}
        await self._send_reply(reply, request.method)

    async def _next_request(self) -> Request | None:
        request = None
        with trio.fail_after(_IDLE_SECONDS):
            while True:
                try:
                    event = self._http.next_event()
                except h11.RemoteProtocolError as error:
                    reply = text_reply("this is no valid HTTP request", error.error_status_hint)
                    await self._send_reply(reply, request.method if request else "GET")
                    return None
                if event is h11.NEED_DATA:
                    self._http.receive_data(await self._stream.receive_some())
                elif isinstance(event, h11.Request):
                    request = _parse(event)
                elif isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
                    return request

    async def _cancel_on_hangup(self, scope: trio.CancelScope) -> None:
        """A page that has moved on aborts its requests, and their reads should stop too."""
        with suppress(trio.BrokenResourceError):
            if data := await self._stream.receive_some():
                self._http.receive_data(data)
                return
        scope.cancel()

    async def _send_reply(self, reply: Reply, method: str) -> None:
        headers = {"Content-Type": reply.type, **reply.headers}
        if reply.rest is None:
            headers.setdefault("Content-Length", str(len(reply.body)))
        reason = HTTPStatus(reply.status).phrase
        head = h11.Response(status_code=reply.status, reason=reason, headers=list(headers.items()))
        async with AsyncExitStack() as stack:
            if reply.rest:
                stack.push_async_callback(reply.rest.aclose)
            await self._send(head)
            if method != "HEAD":
                # A download may be paused. Any other reply holds memory that others wait for.
                await self._send_body(reply.body, math.inf if reply.rest else _IDLE_SECONDS)
                while reply.rest and (part := await anext(reply.rest, None)):
                    await self._send_body(part, math.inf)
        await self._send(h11.EndOfMessage())

    async def _send_body(self, data: Bytes, idle_seconds: float) -> None:
        for start in range(0, len(data), _SENT_BYTES):
            with trio.fail_after(idle_seconds):
                await self._send(h11.Data(bytes(data[start : start + _SENT_BYTES])))

    async def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self._stream.send_all(data)


def _parse(event: h11.Request) -> Request:
    path, _, query = event.target.decode("latin-1").partition("?")
    return Request(
        event.method.decode(),
        [unquote(name, errors="surrogateescape") for name in path.split("/")[1:]],
        dict(parse_qsl(query, keep_blank_values=True)),
        {name.decode(): value.decode("latin-1") for name, value in event.headers},
    )
