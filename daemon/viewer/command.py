"""The viewer's server: its port, access checks, routes, and headers that keep data from running.

The token is the first name of every path. A cookie would not do: browsers send it to every port of
a host, so to the servers of other users too.
"""

import hmac
import logging
import re
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import resources

import trio

from arrayfs.core.base import errors, names
from arrayfs.core.base.errors import ArrayfsError, BadRequest, sentence_of
from arrayfs.core.base.tasks import task_group
from arrayfs.core.namespace.nodes import FileNode
from arrayfs.core.namespace.resolver import walk
from arrayfs.core.stores.sources import split_location
from arrayfs.daemon import http
from arrayfs.daemon.http import Reply, Request, text_reply
from arrayfs.daemon.logs import printable, without_secrets
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.source import open_tree
from arrayfs.daemon.viewer import files, folders, pictures, records
from arrayfs.daemon.viewer.nodes import NodeCache, Path, quote_path

_HOST = "127.0.0.1"
log = logging.getLogger(__name__)

_ROUTES: dict[str, Callable[[NodeCache, Path, Request], Awaitable[Reply]]] = {
    "files": files.send_file,
    "about": folders.about,
    "entries": folders.entries,
    "records": records.page,
    "diff": records.changes,
    "tensors": folders.tensors_page,
    "picture": pictures.picture,
    "plane": pictures.plane,
}
_STATUSES: dict[type[Exception], int] = {
    errors.NotFound: 404,
    errors.BadRequest: 400,
    errors.Denied: 403,
    errors.Changed: 409,
    errors.TooLarge: 422,
    errors.StoreFailed: 502,
    errors.TimedOut: 504,
}
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")  # A tunnel has any port.
_ASSET_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ALWAYS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_CROSS_ORIGIN = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "Range, If-Range",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Expose-Headers": "Accept-Ranges, Content-Range, ETag",
}


async def view_source(location: str, port: int, settings: Settings) -> None:
    source, start = await _source_and_start(location, settings)
    with _listen(port) as listening:
        async with open_tree(source, settings, own_views=True) as tree:
            await tree.bucket.check()
            nodes = NodeCache(tree, without_secrets(tree.bucket.store.locate("")))
            await nodes.node(start)
            token = secrets.token_urlsafe(24)
            address = f"http://{_HOST}:{listening.getsockname()[1]}/{token}/"
            with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                print(f"Viewing {printable(nodes.source)}. Ctrl-C ends it.", file=sys.stderr)
                print(address + (f"#/{quote_path(start)}?enter" if start else ""), flush=True)
                async with task_group() as nursery:
                    nursery.start_soon(http.serve, listening, App(nodes, token).handle)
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
            tree.bucket.store.retrier.failure_timeout = 1  # A later check reports the cause.
            if isinstance(await walk(tree.root(), names), FileNode):
                return parent, names
    return location, []


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise BadRequest(f"cannot listen on port {port}: {cause}; try another --port") from error


class App:
    def __init__(self, nodes: NodeCache, token: str) -> None:
        self._nodes = nodes
        self._token = token
        self._assets = {
            asset.name: asset.read_bytes()
            for asset in (resources.files(__package__) / "static").iterdir()
            if asset.name.rpartition(".")[2] in _ASSET_TYPES
        }

    async def handle(self, request: Request) -> Reply:
        reply = self._refusal(request) or await self._dispatch(request)
        reply.headers = _ALWAYS | reply.headers
        return reply

    def _refusal(self, request: Request) -> Reply | None:
        if not _LOOPBACK.fullmatch(request.headers.get("host", "").lower()):
            return text_reply("the viewer answers only as 127.0.0.1 or localhost", 403)
        given = "".join(request.names[:1]).encode(errors="surrogateescape")
        if not hmac.compare_digest(given, self._token.encode()):
            return text_reply("open the whole address that arrayfs view printed", 403)
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            reply = text_reply("the viewer only reads", 405)
            reply.headers["Allow"] = "GET, HEAD, OPTIONS"
            return reply
        return None

    async def _dispatch(self, request: Request) -> Reply:
        if len(request.names) == 1:
            return Reply(b"", status=308, headers={"Location": f"/{self._token}/"})
        route, *path = request.names[1:]
        try:
            reply = await self._route(route, tuple(filter(None, path)), request)
        except Exception as error:
            if not isinstance(error, errors.ArrayfsError):
                log.exception("a request failed")
            if isinstance(error, errors.Changed):
                self._nodes.forget()
            status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
            reply = text_reply(sentence_of(error), status)
        if route == "files":  # Errors need these too, since a zarr reader has to see a 404.
            reply.headers |= _CROSS_ORIGIN
        return reply

    async def _route(self, route: str, path: Path, request: Request) -> Reply:
        if request.method == "OPTIONS":
            return Reply(b"")
        if route in _ROUTES:
            for name in path:
                if not names.is_usable(name):
                    raise errors.BadRequest(f"{errors.brief(name)} cannot be part of a path")
            return await _ROUTES[route](self._nodes, path, request)
        asset = route or "index.html"
        if path or asset not in self._assets:
            raise errors.NotFound("the viewer has no such page")
        kind = _ASSET_TYPES[asset.rpartition(".")[2]] + "; charset=utf-8"
        return Reply(self._assets[asset], kind, headers={"Content-Security-Policy": _PAGE_POLICY})
