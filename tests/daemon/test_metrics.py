"""The limits of the metrics port, which anybody on the machine can reach."""

from contextlib import AsyncExitStack, asynccontextmanager

import trio
from trio.testing import wait_all_tasks_blocked

from arrayfs.daemon import metrics


@asynccontextmanager
async def serving():
    """Gives a function that connects and sends some bytes."""
    with metrics.listen(("127.0.0.1", 0)) as listening:
        async with trio.open_nursery() as nursery, AsyncExitStack() as streams:
            nursery.start_soon(metrics.serve, listening, lambda: {"/mnt": {"up": 1}})

            async def send(data):
                stream = await trio.open_tcp_stream(*listening.getsockname())
                await (await streams.enter_async_context(stream)).send_all(data)
                return stream

            yield send
            nursery.cancel_scope.cancel()


async def received(stream):
    return b"".join([part async for part in stream])


async def test_one_request_gets_one_reply(mock_clock):
    async with serving() as send:
        stream = await send(b"GET /metrics?a HTTP/1.0\r\n\r\n")
        await stream.send_eof()
        reply = await received(stream)
        assert b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n" in reply
        assert b'arrayfs_up{mountpoint="/mnt"} 1.0' in reply
        for line in b"GET /", b"POST /metrics":
            reply = await received(await send(line + b" HTTP/1.1\r\nHost: a\r\n\r\n"))
            assert reply.startswith(b"HTTP/1.1 404") and b"Connection: close\r\n" in reply
        endless = await send(b"GET /metrics HTTP/1.1\r\nHost: ".ljust((16 << 10) + 1, b"a"))
        assert (await received(endless)).startswith(b"HTTP/1.1 431")


async def test_silent_clients_hold_the_port_for_five_seconds(mock_clock):
    async with serving() as send:
        silent = [await send(b"GET") for _ in range(8)]
        ninth = await send(b"GET /metrics HTTP/1.0\r\n\r\n")
        for seconds in 4.9, 0.2:
            await wait_all_tasks_blocked(0.05)
            assert not any(stream.socket.is_readable() for stream in [*silent, ninth])
            mock_clock.jump(seconds)
        assert [await received(stream) for stream in silent] == [b""] * 8
        assert (await received(ninth)).startswith(b"HTTP/1.1 200")
