"""A plain web server. It has no listings, so folders are inferred from its redirects."""

import math
import re
import time
from functools import partial
from urllib.parse import quote, unquote, urlsplit

from arrayfs.core.base.errors import CannotList, NotFound, StoreFailed, TooLarge
from arrayfs.core.base.limits import SKIPPED_BYTES, human_size
from arrayfs.core.native._native import Source
from arrayfs.core.stores import http_client
from arrayfs.core.stores.backend import (
    Attempt,
    Backend,
    Dialect,
    Listing,
    ObjectInfo,
    RawReply,
    Route,
)
from arrayfs.core.stores.http_client import Reply, basic_login, header_lines
from arrayfs.core.stores.http_objects import (
    error_for,
    header_time_ns,
    is_web_page,
    redirected_away,
)

_GENERATED_INDEX = re.compile(rb"<title>(Index of|Directory listing for) /")
_CONTENT_RANGE = re.compile(r"bytes \d+--?\d+/(\d+)")
_CLOCK_ETAG = re.compile(r'"[0-9a-f]{8}-[0-9a-f]+"')  # nginx: the time in seconds, and the size.


class WebBackend(Backend):
    lists = False

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        self.url = f"{parts.scheme}://{host}{quote(parts.path, safe='/%:@!$&()*+,;=').rstrip('/')}"
        self._query = f"?{parts.query}" if parts.query else ""
        self.realm = f"{parts.username or ''}{self._query}"
        self.variant = parts.password or ""
        self._headers = {"Authorization": basic_login(parts)} if parts.username else {}
        self._shows_folders = False

    def stat(self, key: str, attempt: Attempt) -> ObjectInfo:
        info, settled = self._describe(key, attempt)
        if not settled:
            _wait_out_second(attempt)
            info, _ = self._describe(key, attempt)
        return info

    def configure(self, source: Source) -> None:
        http_client.configure(source, self.url)

    def route(self, attempt: Attempt) -> Route:
        headers = header_lines(self._headers)
        return Route(Dialect.WEB, f"{self.url}/", self._query, headers, seconds=math.inf)

    def explain(
        self, key: str, tries: int, raw: RawReply | None, label: str, attempt: Attempt
    ) -> None:
        assert raw
        self._check_file(Reply(raw), key, (200, 206, 416))

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        raise CannotList(f"{self.locate(prefix)}: a web server has no listings; ask for a name")

    def is_folder(self, prefix: str, attempt: Attempt) -> bool:
        """Servers that know folders redirect `name` to `name/`."""
        reply = self._request("HEAD", prefix.rstrip("/"), {}, attempt)
        if reply.status in (408, 429) or (reply.status >= 500 and reply.status != 501):
            raise error_for(reply, self.locate(prefix))
        if _is_folder(reply, prefix.rstrip("/")):
            return True
        if not self._shows_folders:
            raise CannotList(f"{self.locate(prefix)}: the server does not show folders")
        return False

    def check(self, attempt: Attempt) -> None:
        # Many servers answer 403 or 404 for a folder whose files they do serve.
        reply = self._request("GET", "", {}, attempt)
        if reply.status == 401 or (reply.status >= 500 and reply.status != 501):
            raise error_for(reply, self.url)
        # A static host has a front page too, but answers 404 for its other folders.
        self._shows_folders = bool(_GENERATED_INDEX.search(reply.body))

    def _describe(self, key: str, attempt: Attempt) -> tuple[ObjectInfo, bool]:
        """The object, and whether its generation can be trusted yet (see `_is_settled`)."""
        reply = self._request("HEAD", key, {}, attempt)
        if reply.status not in (403, 405, 501) or _is_folder(reply, key):
            self._check_file(reply, key, (200,))
            if reply.length is not None:
                return _info(reply, reply.length)
        reply = self._request("GET", key, {"Range": "bytes=0-0"}, attempt, SKIPPED_BYTES)
        self._check_file(reply, key, (200, 206, 416))
        return _info(reply, self._size(reply, key))

    def _size(self, reply: Reply, key: str) -> int:
        """From the reply to a request for the first byte."""
        if reply.status == 416:
            return 0
        if reply.status == 206:
            if stated := _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "")):
                return int(stated[1])
            raise StoreFailed(f"{self.locate(key)}: the server sent a part without saying which")
        if reply.length is None and reply.received > SKIPPED_BYTES:
            raise TooLarge(
                f"{self.locate(key)}: the server gives no size, and the object is over the "
                f"limit of {human_size(SKIPPED_BYTES)} for measuring it"
            )
        return reply.received if reply.length is None else reply.length

    def _request(
        self, method: str, key: str, headers: dict[str, str], attempt: Attempt, counted: int = 0
    ) -> Reply:
        url = f"{self.url}/{quote(key, errors='surrogateescape')}{self._query}"
        headers = {**self._headers, **headers}
        send = partial(http_client.request, limit=4096, counted=counted, is_slow=bool(counted))
        reply = send(method, url, headers, attempt)
        if reply.headers.get("x-goog-stored-content-encoding") != "gzip":
            return reply
        # We accept gzip only here, since some servers would compress on the fly and ignore ranges.
        return send(method, url, {**headers, "Accept-Encoding": "gzip"}, attempt)

    def _check_file(self, reply: Reply, key: str, statuses: tuple[int, ...]) -> None:
        if _is_folder(reply, key):
            raise NotFound(f"{self.locate(key)}: a folder, not an object")
        path = _path_of(reply)
        # A download link under another name may serve the object, but cannot say that it is absent.
        if not path.endswith(f"/{key}") and (
            path.endswith("/")
            or reply.status in (404, 410)
            or (is_web_page(reply) and not key.lower().endswith((".html", ".htm")))
        ):
            raise redirected_away(reply, self.locate(key))
        if reply.status not in statuses:
            raise error_for(reply, self.locate(key))


def _path_of(reply: Reply) -> str:
    return unquote(urlsplit(reply.url).path, errors="surrogateescape") or "/"


def _is_folder(reply: Reply, key: str) -> bool:
    """Whether `key` led to `key/`. A redirect to another folder, such as `/login/`, is no sign."""
    folder = f"/{key}/" if key else "/"
    return _path_of(reply).endswith((folder, folder + "index.html"))


def _generation(reply: Reply) -> str:
    return str(reply.headers.get("ETag") or reply.headers.get("Last-Modified") or "")


def _info(reply: Reply, size: int) -> tuple[ObjectInfo, bool]:
    return ObjectInfo(size, _generation(reply), header_time_ns(reply)), _is_settled(reply)


def _is_settled(reply: Reply) -> bool:
    """False if the generation is a time in this very second, which a change would not alter."""
    modified, etag = header_time_ns(reply), reply.headers.get("ETag")
    by_clock = not etag or _CLOCK_ETAG.fullmatch(etag)
    return not (by_clock and modified and modified == header_time_ns(reply, "Date"))


def _wait_out_second(attempt: Attempt) -> None:
    """Once the second of an object's last change is over, any further change shows in its time."""
    attempt.progress()
    time.sleep(1)
    attempt.progress()
