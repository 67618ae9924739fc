"""Google Cloud Storage through its JSON API, with the credentials that gcsfs finds."""

import json
import os
import re
import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from arrayfs.core.base.errors import CannotList, Denied, NotFound, StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.backend import (
    Attempt,
    Declined,
    Download,
    Listing,
    ObjectInfo,
    Span,
    Transient,
)
from arrayfs.core.stores.cloud import HISTORY, CloudBackend, Head, Put, Session
from arrayfs.core.stores.gcs_writes import open_session
from arrayfs.core.stores.http_client import HttpClient, Reply
from arrayfs.core.stores.http_objects import (
    DOCUMENT_BYTES,
    as_download,
    iso_time_ns,
    range_header,
    refusal,
)
from arrayfs.core.stores.http_reply import Body

_DEFAULT_ENDPOINT = "https://storage.googleapis.com"
_LISTED_FIELDS = "items(name,size,generation,updated),prefixes,nextPageToken"
_PLAIN = re.compile(r"[A-Za-z0-9_./-]*")
_LABELS = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "metadata",
)


class GcsBackend(CloudBackend):
    part_bytes = 32 * MiB  # They go one after the other, each with a round trip.

    def __init__(
        self, bucket: str, root: str, endpoint: str | None, anonymous: bool, key_file: str | None
    ) -> None:
        self.url = f"gs://{bucket}/{root}".rstrip("/")
        self._bucket = bucket
        self._root = root
        endpoint = endpoint or os.environ.get("STORAGE_EMULATOR_HOST") or _DEFAULT_ENDPOINT
        if "://" not in endpoint:
            endpoint = f"http://{endpoint}"
        self.realm = self._endpoint = endpoint.rstrip("/").removesuffix("/storage/v1")
        self._objects = f"/storage/v1/b/{quote(bucket, safe='')}/o"
        self._login = None if anonymous else _Login(self.url, key_file, "read_only")
        self._write_login = None if anonymous else _Login(self.url, key_file, "read_write")
        self._client = HttpClient()

    def head(self, key: str, attempt: Attempt) -> Head:
        with self._get(self._object(key), {}, {}, key, attempt) as reply:
            item = self.document(reply, key)
        labels = {name: item[name] for name in _LABELS if item.get(name)}
        history = str(labels.get("metadata", {}).get(HISTORY, ""))
        return Head(key, self.describe(item, key), history, labels)

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        query = {"alt": "media", "ifGenerationMatch": pinned, "ifGenerationNotMatch": unless}
        # Unless we accept gzip, GCS unpacks an object stored so, and ignores the range.
        headers = {"Accept-Encoding": "gzip", **range_header(span)}
        with self._get("/download" + self._object(key), query, headers, key, attempt) as reply:
            generation = reply.headers.get("x-goog-generation", "")
            yield as_download(
                reply, self.locate(key), generation, lambda: self.stat(key, attempt).size
            )

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        query = {
            "prefix": self._root + prefix + stem,
            "delimiter": "/",
            "maxResults": str(limit),
            "pageToken": str(cursor or ""),
            "fields": _LISTED_FIELDS,
            "prettyPrint": "false",
        }
        try:
            with self._get(self._objects, query, {}, prefix + stem, attempt) as reply:
                page = self.document(reply, prefix)
        except NotFound as error:
            raise self._no_bucket() from error
        except _Forbidden as error:
            raise CannotList(str(error)) from error
        skip = len(self._root + prefix)
        return Listing(
            {item["name"][skip:]: self.describe(item, prefix) for item in page.get("items") or ()},
            [folder[skip:-1] for folder in page.get("prefixes") or () if len(folder) > skip],
            page.get("nextPageToken") or None,
        )

    def session(self, put: Put) -> Session:
        return open_session(self, put)

    def remove(self, key: str, expected: ObjectInfo, attempt: Attempt) -> None:
        url = self._url(self._object(key), {"ifGenerationMatch": expected.generation})
        with self.send("DELETE", url, {}, key, attempt):
            pass

    def name_of(self, key: str) -> str:
        return self._root + key

    def upload_url(self, query: Mapping[str, str]) -> str:
        return self._url("/upload" + self._objects, query)

    def copy_url(self, source: str, key: str, query: Mapping[str, str]) -> str:
        target = self._object(key).removeprefix("/storage/v1")
        return self._url(f"{self._object(source)}/rewriteTo{target}", query)

    @contextmanager
    def send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        key: str,
        attempt: Attempt,
        body: Body | None = None,
        accepted: Container[int] = (),
    ) -> Iterator[Reply]:
        """A request that changes something. Any status but a success or `accepted` raises."""
        if self._write_login:
            self._write_login.sign(headers)
        with self._client.request(method, url, headers, attempt, follow=False, body=body) as reply:
            if reply.status not in (200, 201, 204) and reply.status not in accepted:
                raise self._refusal(reply, key)
            yield reply

    def close(self) -> None:
        self._client.close()

    def _object(self, key: str) -> str:
        return f"{self._objects}/{_escape(self._root + key)}"

    @contextmanager
    def _get(
        self,
        path: str,
        query: Mapping[str, str],
        headers: dict[str, str],
        key: str,
        attempt: Attempt,
    ) -> Iterator[Reply]:
        if self._login:
            self._login.sign(headers)
        with self._client.request("GET", self._url(path, query), headers, attempt) as reply:
            if reply.status not in (200, 206, 416):
                raise self._refusal(reply, key)
            yield reply

    def _url(self, path: str, query: Mapping[str, str]) -> str:
        text = "&".join([f"{name}={_escape(value)}" for name, value in query.items() if value])
        return f"{self._endpoint}{path}?{text}"

    def _refusal(self, reply: Reply, key: str) -> Exception:
        detail = reply.read(4096).decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            detail = str(json.loads(detail)["error"]["message"])
        if reply.status == 404 and "bucket does not exist" in detail:
            return self._no_bucket()
        if reply.status == 400 and "match calculated CRC32C" in detail:
            return Declined("the data was damaged on its way")
        error = refusal(reply, self.locate(key), detail)
        return _Forbidden(str(error)) if isinstance(error, Denied) else error

    def _no_bucket(self) -> StoreFailed:
        # Not NotFound: the chunks of a deleted bucket must not read as fill values.
        return StoreFailed(f"gs://{self._bucket}: no such bucket")

    def document(self, reply: Reply, key: str) -> dict[str, Any]:
        try:
            return dict(json.loads(reply.read(DOCUMENT_BYTES)))
        except (ValueError, TypeError) as error:
            raise self._not_gcs(key) from error

    def describe(self, item: Mapping[str, Any], key: str) -> ObjectInfo:
        try:
            size, generation = int(item["size"]), str(item.get("generation", ""))
        except (KeyError, ValueError, TypeError) as error:
            raise self._not_gcs(key) from error
        return ObjectInfo(size, generation, iso_time_ns(item.get("updated")))

    def _not_gcs(self, key: str) -> StoreFailed:
        return StoreFailed(f"{self.locate(key)}: the endpoint does not answer as GCS does")


def _escape(text: str) -> str:
    if _PLAIN.fullmatch(text):  # `quote` goes through a text a character at a time.
        return text.replace("/", "%2F")
    return quote(text, safe="", errors="surrogateescape")


class _Forbidden(Denied):
    """Refused by the server, as opposed to having no credentials to send."""


class _Login:
    """Finds credentials at the first request, so that the search runs under its deadline."""

    def __init__(self, subject: str, key_file: str | None, access: str) -> None:
        self._subject = subject
        self._access = access
        self._key_file = key_file
        self._lock = threading.Lock()
        self._credentials: Any = None

    def sign(self, headers: dict[str, str]) -> None:
        from google.auth.exceptions import TransportError

        with self._lock:
            self._credentials = self._credentials or self._find()
        try:
            self._credentials.apply(headers)
        except TransportError as error:
            raise Transient("cannot reach the server that issues access tokens") from error
        except Exception as error:
            raise Denied(f"{self._subject}: the credentials were refused: {error}") from error
        if token := headers.pop("authorization", None):
            headers["Authorization"] = token

    def _find(self) -> Any:
        from gcsfs.credentials import GoogleCredentials

        # gcsfs would take a missing file's name for a token, and send it to Google.
        if self._key_file and not os.path.isfile(self._key_file):
            raise Denied(f"{self._subject}: no credentials file {self._key_file}")
        try:
            # A named method, because the default one ends by going anonymous without a word.
            return GoogleCredentials("", self._access, self._key_file or "google_default")
        except Exception as error:
            if self._key_file:
                problem = f"{self._key_file} holds no Google credentials"
            else:
                problem = (
                    "no credentials found: run `gcloud auth application-default login`, "
                    "give --credentials FILE, or use --anonymous for a public bucket"
                )
            raise Denied(f"{self._subject}: {problem}") from error
