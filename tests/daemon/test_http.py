"""What the HTTP server does about a client that stops taking a reply."""

import socket

import trio

from arrayfs.daemon import http


async def test_a_stalled_client_frees_what_its_reply_holds(monkeypatch):
    monkeypatch.setattr(http, "_IDLE_SECONDS", 0.1)
    freed = trio.Event()

    async def handle(request):
        request.until_sent.callback(freed.set)
        return http.Reply(bytes(64 << 20))

    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.create_connection(listening.getsockname()) as client,
    ):
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(http.serve, listening, handle)
            await freed.wait()
            nursery.cancel_scope.cancel()
