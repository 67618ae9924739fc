"""A plain web server. It has no listings, so folders are inferred from its redirects."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote, urlsplit

from arrayfs.core.base.errors import CannotList, NotFound, TooLarge
from arrayfs.core.base.limits import SKIPPED_BYTES, MiB, human_size
from arrayfs.core.stores.backend import Attempt, Download, Listing, ObjectInfo, Span
from arrayfs.core.stores.http_client import basic_login
from arrayfs.core.stores.http_objects import (
    HttpBackend,
    body_position,
    error_for,
    header_time_ns,
    is_web_page,
    range_header,
    redirected_away,
)
from arrayfs.core.stores.http_reply import Reply

_GENERATED_INDEX = re.compile(rb"<title>(Index of|Directory listing for) /")
_CLOCK_ETAG = re.compile(r'"[0-9a-f]{8}-[0-9a-f]+"')  # nginx: the time in seconds, and the size.


class WebBackend(HttpBackend):
    lists = False

    def __init__(self, url: str) -> None:
        super().__init__()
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

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        # `pinned` is checked on the answer: servers differ on If-Match with weak tags.
        headers = range_header(span)
        if unless.endswith('"'):
            headers["If-None-Match"] = unless
        for may_wait in (not pinned, False):
            with self._request("GET", key, headers, attempt) as reply:
                self._check_file(reply, key, (200, 206, 416))
                if _is_settled(reply) or not may_wait:
                    yield self._as_download(reply, key, _generation(reply), attempt)
                    return
            _wait_out_second(attempt)

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        raise CannotList(f"{self.locate(prefix)}: a web server has no listings; ask for a name")

    def is_folder(self, prefix: str, attempt: Attempt) -> bool:
        """Servers that know folders redirect `name` to `name/`."""
        with self._request("HEAD", prefix.rstrip("/"), {}, attempt) as reply:
            if reply.status in (408, 429) or (reply.status >= 500 and reply.status != 501):
                raise error_for(reply, self.locate(prefix))
            if _is_folder(reply, prefix.rstrip("/")):
                return True
        if not self._shows_folders:
            raise CannotList(f"{self.locate(prefix)}: the server does not show folders")
        return False

    def check(self, attempt: Attempt) -> None:
        # Many servers answer 403 or 404 for a folder whose files they do serve.
        with self._request("GET", "", {}, attempt) as reply:
            if reply.status == 401 or (reply.status >= 500 and reply.status != 501):
                raise error_for(reply, self.url)
            # A static host has a front page too, but answers 404 for its other folders.
            self._shows_folders = bool(_GENERATED_INDEX.search(reply.read(4096)))

    def _describe(self, key: str, attempt: Attempt) -> tuple[ObjectInfo, bool]:
        """The object, and whether its generation can be trusted yet (see `_is_settled`)."""
        with self._request("HEAD", key, {}, attempt) as reply:
            if reply.status not in (403, 405, 501) or _is_folder(reply, key):
                self._check_file(reply, key, (200,))
                if reply.length is not None:
                    return _info(reply, reply.length)
        with self._request("GET", key, range_header(Span(0, 1)), attempt) as reply:
            self._check_file(reply, key, (200, 206, 416))
            _, size = body_position(reply, self.locate(key), lambda: 0)
            return _info(reply, self._measure(reply, key, attempt) if size is None else size)

    def _measure(self, reply: Reply, key: str, attempt: Attempt) -> int:
        size, scratch = 0, memoryview(bytearray(MiB))
        while count := reply.readinto(scratch):
            size += count
            attempt.progress()
            if size > SKIPPED_BYTES:
                raise TooLarge(
                    f"{self.locate(key)}: the server gives no size, and the object is over the "
                    f"limit of {human_size(SKIPPED_BYTES)} for measuring it"
                )
        return size

    @contextmanager
    def _request(
        self, method: str, key: str, headers: dict[str, str], attempt: Attempt
    ) -> Iterator[Reply]:
        url = f"{self.url}/{quote(key, errors='surrogateescape')}{self._query}"
        headers = {**self._headers, **headers}
        with self._client.request(method, url, headers, attempt) as reply:
            if reply.headers.get("x-goog-stored-content-encoding") != "gzip":
                yield reply
                return
        # We accept gzip only here, since some servers would compress on the fly and ignore ranges.
        headers["Accept-Encoding"] = "gzip"
        with self._client.request(method, url, headers, attempt) as reply:
            yield reply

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
