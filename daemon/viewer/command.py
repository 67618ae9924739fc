"""Opening the source and the port, and serving until a signal comes."""

import secrets
import signal
import socket
import sys
from contextlib import suppress

import trio

from arrayfs.core.base.errors import ArrayfsError, BadRequest
from arrayfs.core.base.tasks import task_group
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.namespace.resolver import walk
from arrayfs.core.stores.sources import split_location
from arrayfs.daemon import http, process
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.source import open_tree
from arrayfs.daemon.terminal import printable
from arrayfs.daemon.urls import without_secrets
from arrayfs.daemon.viewer.app import App
from arrayfs.daemon.viewer.nodes import NodeCache, quote_path

_LOOPBACK = "127.0.0.1"


async def view_source(location: str, port: int, settings: Settings) -> None:
    process.tune_malloc()
    source, start = await _source_and_start(location, settings)
    with _listen(port) as listening:
        async with open_tree(source, settings, own_views=True) as tree:
            tree.bucket.engine.cache.owns_buffers = True
            await tree.bucket.check()
            nodes = NodeCache(tree, without_secrets(tree.bucket.store.locate("")))
            await nodes.node(start)
            token = secrets.token_urlsafe(24)
            address = f"http://{_LOOPBACK}:{listening.getsockname()[1]}/{token}/"
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                print(f"Viewing {printable(nodes.source)}. Ctrl-C ends it.", file=sys.stderr)
                print(address + (f"#/{quote_path(start)}?enter" if start else ""), flush=True)
                async with task_group() as nursery:
                    nursery.start_soon(http.serve, listening, App(nodes, token).handle)
                    nursery.start_soon(process.trim_heap)
                    await anext(signals)
                    nursery.cancel_scope.cancel()


async def _source_and_start(location: str, settings: Settings) -> tuple[str, list[str]]:
    """Split into the root to serve and the path to show. A file or `@` path roots at its folder."""
    parent, names = split_location(location)
    if any(name.endswith("@") for name in names):
        return parent, names
    if not names:
        return location, []
    with suppress(ArrayfsError):  # The user may have access to a folder but not to its parent.
        async with open_tree(parent, settings) as tree:
            tree.bucket.store.source.limit_failures(1)  # A later check reports the cause.
            if isinstance(await walk(tree.root(), names), FileNode):
                return parent, names
    return location, []


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise BadRequest(f"cannot listen on port {port}: {cause}; try another --port") from error
