"""A Hugging Face repository at one commit, which the first request fixes.

Nothing in a commit changes, so it is every object's generation, and listings are kept.
"""

import bisect
import ipaddress
import json
import math
import os
import re
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote, urljoin, urlsplit

from arrayfs.core.base.errors import Denied, NotFound, StoreFailed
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
from arrayfs.core.stores.http_client import Reply, header_lines
from arrayfs.core.stores.http_objects import (
    error_for,
    foreign_reply,
    is_web_page,
    iso_time_ns,
    redirected_away,
)

_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="next"')
_SHA = re.compile("[0-9a-f]{40,64}")
_KEPT_FOLDERS = 64
_MOST_PAGES = 1000

_Entries: TypeAlias = list[tuple[str, int]]


class _Commit(NamedTuple):
    sha: str
    mtime_ns: int


class HubBackend(Backend):
    def __init__(
        self, found: re.Match[str], endpoint: str | None, anonymous: bool, token_file: str | None
    ) -> None:
        """`found` is the `hf://` URL, as `sources.py` has parsed it."""
        root = found["rest"].strip("/")
        kind = found["kind"] or "models"
        self.url = found.string.rstrip("/")
        self._repo = found["repo"]
        self._root = root and root + "/"
        self._revision = unquote(found["revision"] or "main")
        if not _SHA.fullmatch(self._revision):  # Another backend may find it at another commit.
            self.variant = os.urandom(8).hex()
        self.realm = self._endpoint = (endpoint or "https://huggingface.co").rstrip("/")
        self._api = f"{self._endpoint}/api/{kind}/{found['id']}"
        self._files = f"{self._endpoint}/{'' if kind == 'models' else kind + '/'}{found['id']}"
        token = None if anonymous else _find_token(token_file)
        self._withholds_token = bool(token) and not _is_private(self._endpoint)
        sends_token = token and not self._withholds_token
        self._login = {"Authorization": f"Bearer {token}"} if sends_token else {}
        self._lock = threading.Lock()
        self._pinned: _Commit | None = None
        self._folders: OrderedDict[str, _Entries] = OrderedDict()

    def check(self, attempt: Attempt) -> None:
        self._commit(attempt)

    def stat(self, key: str, attempt: Attempt) -> ObjectInfo:
        folder, slash, name = key.rpartition("/")
        entries = self._folder(folder + slash, attempt)
        at = bisect.bisect_left(entries, (name,))
        if at == len(entries) or entries[at][0] != name:
            raise NotFound(f"{self.locate(key)}: no such object")
        return ObjectInfo(entries[at][1], *self._commit(attempt))

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        entries, commit = self._folder(prefix, attempt), self._commit(attempt)
        start = cursor if isinstance(cursor, int) else bisect.bisect_left(entries, (stem,))
        page = [entry for entry in entries[start : start + limit + 1] if entry[0].startswith(stem)]
        return Listing(
            {name: ObjectInfo(size, *commit) for name, size in page[:limit] if name[-1] != "/"},
            [name[:-1] for name, _ in page[:limit] if name[-1] == "/"],
            start + limit if len(page) > limit else None,
        )

    def configure(self, source: Source) -> None:
        http_client.configure(source, self._endpoint)

    def route(self, attempt: Attempt) -> Route:
        commit = self._commit(attempt)
        prefix = f"{self._files}/resolve/{commit.sha}/{_quoted(self._root)}"
        return Route(Dialect.HUB, prefix, "", header_lines(self._login), *commit, seconds=math.inf)

    def explain(
        self, key: str, tries: int, raw: RawReply | None, label: str, attempt: Attempt
    ) -> None:
        assert raw
        reply = Reply(raw)
        if reply.status in (200, 206, 416):
            size = reply.headers.get("Content-Range", f"/{reply.length}").rpartition("/")[2]
            if is_web_page(reply) and size != str(self.stat(key, attempt).size):
                raise redirected_away(reply, self.locate(key))
            return
        error = self._error_for(reply, key)
        if isinstance(error, NotFound) and reply.headers.get("X-Error-Code") != "EntryNotFound":
            self.stat(key, attempt)  # Only a file that the commit lacks may be a fill value.
            raise StoreFailed(f"{self.locate(key)}: the hub lists it, but does not serve it")
        raise error

    def _commit(self, attempt: Attempt) -> _Commit:
        if self._pinned is None:
            url = f"{self._api}/revision/{quote(self._revision, safe='')}"
            reply = self._get(url, attempt)
            if reply.status == 404:
                raise self._gone(reply)
            described = self._document(reply, "")
            sha = described.get("sha") if isinstance(described, dict) else None
            if not isinstance(sha, str) or not _SHA.fullmatch(sha):
                raise self._not_the_hub()
            with self._lock:  # If requests race, the first to get here fixes the commit for all.
                modified = iso_time_ns(str(described.get("lastModified")))
                self._pinned = self._pinned or _Commit(sha, modified)
        return self._pinned

    def _folder(self, prefix: str, attempt: Attempt) -> _Entries:
        """Names in key order, those of folders with a closing slash, and their sizes."""
        if (kept := self._folders.get(prefix)) is not None:
            return kept
        path = _quoted(f"/{self._root}{prefix}".rstrip("/"))
        url, entries = f"{self._api}/tree/{self._commit(attempt).sha}{path}", list[Any]()
        for _ in range(_MOST_PAGES):
            reply = self._get(url, attempt)
            if reply.status == 404 and reply.headers.get("X-Error-Code") == "EntryNotFound":
                break
            if reply.status == 404:
                raise self._gone(reply)
            entries += self._entries(self._document(reply, prefix))
            following = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            attempt.progress()
            if not following:
                break
            url = urljoin(url, following[1])
        else:
            raise StoreFailed(f"{self.locate(prefix)}: its listing has over {_MOST_PAGES} pages")
        entries.sort()
        with self._lock:
            self._folders[prefix] = entries
            if len(self._folders) > _KEPT_FOLDERS:
                self._folders.popitem(last=False)
        return entries

    def _entries(self, page: Any) -> _Entries:
        if not isinstance(page, list):
            raise self._not_the_hub()
        try:
            return [
                (name + "/", 0) if item["type"] == "directory" else (name, int(item["size"]))
                for item in page
                if (name := item["path"].rpartition("/")[2])
            ]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self._not_the_hub() from error

    def _get(self, url: str, attempt: Attempt) -> Reply:
        at_home = urlsplit(url)[:2] == urlsplit(self._endpoint)[:2]
        return http_client.request("GET", url, self._login if at_home else {}, attempt)

    def _document(self, reply: Reply, key: str) -> Any:
        if reply.status != 200:
            raise self._error_for(reply, key)
        try:
            return json.loads(reply.body)
        except (ValueError, RecursionError) as error:
            raise self._not_the_hub() from error

    def _error_for(self, reply: Reply, key: str) -> Exception:
        error = error_for(reply, self.locate(key), reply.headers.get("X-Error-Message", ""))
        if isinstance(error, Denied):
            advice = "the token has no access" if self._login else "set HF_TOKEN"
            if self._withholds_token:
                advice = "the token is not sent over plain http; use an https endpoint"
            return Denied(
                f"{error}; there is no such repository, or it is private or gated: {advice}"
            )
        if reply.status == 410:  # The Hub itself says 404 for a file that is not there.
            return foreign_reply(reply, self.locate(key), "Hugging Face")
        return error

    def _gone(self, reply: Reply) -> StoreFailed:
        # With NotFound, the chunks of a deleted repository would read as fill values.
        if not (code := reply.headers.get("X-Error-Code")):
            return foreign_reply(reply, self._repo, "Hugging Face")
        what = "revision" if code == "RevisionNotFound" else "repository"
        return StoreFailed(f"{self._repo}: no such {what}")

    def _not_the_hub(self) -> StoreFailed:
        return StoreFailed(f"{self._repo}: the endpoint does not answer as Hugging Face does")


def _quoted(path: str) -> str:
    return quote(path, errors="surrogateescape")


def _is_private(endpoint: str) -> bool:
    """Whether what is sent to `endpoint` is encrypted or stays on this machine."""
    url = urlsplit(endpoint)
    try:
        return url.scheme == "https" or ipaddress.ip_address(url.hostname or "").is_loopback
    except ValueError:
        return url.hostname == "localhost"


def _find_token(named_file: str | None) -> str | None:
    """Look for the token in `named_file`, or else where Hugging Face's own tools look."""
    token = "" if named_file else os.getenv("HF_TOKEN") or os.getenv("HUGGING_FACE_HUB_TOKEN")
    if not token:
        home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        path = os.path.expanduser(named_file or os.getenv("HF_TOKEN_PATH") or f"{home}/token")
        try:
            token = Path(path).read_text(errors="replace")
        except OSError as error:
            if named_file:
                raise Denied(f"cannot read the token in {named_file}: {error.strerror}") from error
            return None
    if not re.fullmatch(r"[!-~]*", token := token.strip()):
        raise Denied("the Hugging Face token holds spaces or other characters that no token has")
    return token
