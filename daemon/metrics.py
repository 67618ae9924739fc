"""Prometheus metrics: the figures of `status`, by mount point, at /metrics."""

import socket
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

from arrayfs.core.base.errors import BadRequest
from arrayfs.daemon.terminal import printable

Figures: TypeAlias = Mapping[str, Mapping[str, float]]

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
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
    """Connections are few and short, because anybody on the machine can open one."""
    from arrayfs.daemon import http  # Importing h11 would slow the start of every mount.

    async def respond(request: http.Request) -> http.Reply:
        if (request.method, request.names) == ("GET", ["metrics"]):
            return http.Reply(render(collect()), _CONTENT_TYPE)
        return http.Reply(b"Metrics are at /metrics.\n", _CONTENT_TYPE, 404)

    await http.serve(listening, respond, connections=8, seconds=5, keep_alive=False)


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
