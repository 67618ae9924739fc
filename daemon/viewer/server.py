"""HTTP/1.1 on one connection. h11 parses and frames; nothing here logs a request's path."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from http import HTTPStatus
from typing import TypeAlias
from urllib.parse import parse_qsl, unquote

import h11
import trio

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.base.tasks import task_group
from arrayfs.daemon.viewer.messages import Reply, Request, text_reply

log = logging.getLogger(__name__)

Answer: TypeAlias = Callable[[Request], Awaitable[Reply]]

_IDLE_SECONDS = 30


async def serve_connection(answer: Answer, stream: trio.SocketStream) -> None:
    """Whatever goes wrong ends this connection only. A body that is cut short shows as such."""
    async with stream:
        try:
            await _Connection(answer, stream).serve()
        except (trio.BrokenResourceError, trio.TooSlowError):
            pass
        except ArrayfsError as error:
            log.error("%s", error)
        except Exception:
            log.exception("a reply failed")


class _Connection:
    def __init__(self, answer: Answer, stream: trio.SocketStream) -> None:
        self._answer = answer
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)

    async def serve(self) -> None:
        while request := await self._next_request():
            async with task_group() as nursery:
                nursery.start_soon(self._cancel_on_hangup, nursery.cancel_scope)
                await self._send_reply(await self._answer(request), request.method)
                nursery.cancel_scope.cancel()
            if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            self._http.start_next_cycle()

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
                await self._send(h11.Data(bytes(reply.body)))
                while reply.rest and (part := await anext(reply.rest, None)):
                    await self._send(h11.Data(bytes(part)))
        await self._send(h11.EndOfMessage())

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
