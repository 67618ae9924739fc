"""Prometheus metrics: the figures of `status`, by mount point, at /metrics."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeAlias

import trio

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import KiB
from arrayfs.core.base.tasks import task_group
from arrayfs.daemon.logs import printable

Figures: TypeAlias = Mapping[str, Mapping[str, float]]

_SCRAPERS = 8
_SCRAPE_SECONDS = 5
_COUNTERS = {
    "reads": "Reads by the kernel, which answers repeated ones from its own cache.",
    "read_bytes": "Bytes given to the kernel.",
    "errors": "Failed lookups, opens and reads, other than of missing names.",
    "requests": "Requests to the store, retries included.",
    "retries": "Requests that failed or fell silent.",
    "fetched_bytes": "Bytes of objects received from the store.",
    "written_bytes": "Bytes of objects put in the store.",
    "memory_hits": "Lookups that the memory cache answered.",
    "memory_misses": "Lookups that it did not.",
    "disk_hit_bytes": "Bytes taken from the disk cache.",
    "disk_errors": "Failures of the disk cache.",
    "disk_damaged": "Damaged files found in the disk cache.",
    "restarts": "Times that the daemon replaced the mount's process.",
}
_GAUGES = {
    "up": "Whether the mount is being served.",
    "requests_in_flight": "Requests that the store has yet to finish.",
    "memory_used_bytes": "The part of the memory budget in use.",
    "memory_budget_bytes": "The mount's memory budget.",
    "resident_bytes": "Resident memory of the mount's process.",
    "disk_used_bytes": "What the shared disk cache held when this mount last wrote to it.",
    "disk_size_bytes": "The most that the disk cache may hold.",
}


def listen(address: tuple[str, int]) -> socket.socket:
    host, port = address
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        raise BadRequest(f"cannot serve metrics on {host}:{port}: {error.strerror}") from error


async def serve(listening: socket.socket, collect: Callable[[], Figures]) -> None:
    """A few connections at a time, each briefly: anybody on the machine can connect."""
    turns = trio.Semaphore(_SCRAPERS)

    async def answer(stream: trio.SocketStream) -> None:
        async with stream:
            with trio.move_on_after(_SCRAPE_SECONDS), suppress(trio.BrokenResourceError):
                await _answer(stream, collect)
        turns.release()

    own = trio.socket.from_stdlib_socket(listening.dup())
    async with trio.SocketListener(own) as listener, task_group() as nursery:
        while True:
            await turns.acquire()
            try:
                nursery.start_soon(answer, await listener.accept())
            except OSError:  # Out of descriptors, for now.
                turns.release()
                await trio.sleep(1)


async def _answer(stream: trio.SocketStream, collect: Callable[[], Figures]) -> None:
    request = b""
    while b"\r\n\r\n" not in request:
        if len(request) > 16 * KiB or not (more := await stream.receive_some()):
            return
        request += more
    if request.startswith((b"GET /metrics ", b"GET /metrics?")):
        status, body = "200 OK", render(collect())
    else:
        status, body = "404 Not Found", b"Metrics are at /metrics.\n"
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    await stream.send_all(head.encode() + body)


def render(figures: Figures) -> bytes:
    from prometheus_client import generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def families() -> Iterator[Any]:
        for name, meaning in (_GAUGES | _COUNTERS).items():
            kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
            family = kind(f"arrayfs_{name}", meaning, labels=["mountpoint"])
            for mountpoint, values in figures.items():
                if name in values:
                    family.add_metric([printable(mountpoint)], values[name])
            yield family

    return generate_latest(SimpleNamespace(collect=families))
