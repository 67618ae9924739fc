"""The viewer's access checks, its routes, and the headers that keep stored data from running.

The token is the first name of every path. A cookie would not do: browsers send it to every port of
a host, so to the servers of other users too.
"""

import hmac
import logging
import re
from collections.abc import Awaitable, Callable
from importlib import resources

from arrayfs.core.base import errors, names
from arrayfs.core.base.errors import sentence_of
from arrayfs.daemon.http import Reply, Request, text_reply
from arrayfs.daemon.viewer import files, folders, pictures, planes, records, tensors, versions
from arrayfs.daemon.viewer.nodes import NodeCache, Path

log = logging.getLogger(__name__)

_ROUTES: dict[str, Callable[[NodeCache, Path, Request], Awaitable[Reply]]] = {
    "files": files.send_file,
    "about": folders.about,
    "entries": folders.entries,
    "records": records.page,
    "diff": versions.changes,
    "tensors": tensors.page,
    "picture": pictures.picture,
    "plane": planes.plane,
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
        if route == "files":  # Errors need these too, since a 404 means an absent chunk.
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
