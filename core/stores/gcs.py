"""Google Cloud Storage through its JSON API, with the credentials that gcsfs finds."""

import base64
import itertools
import json
import os
import re
import threading
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlsplit

from arrayfs.core.base.errors import CannotList, Denied, NotFound, StoreFailed
from arrayfs.core.base.limits import MiB
from arrayfs.core.stores.backend import (
    Attempt,
    Condition,
    Download,
    Listing,
    NotApplied,
    ObjectInfo,
    Span,
    Transient,
)
from arrayfs.core.stores.cloud import (
    HISTORY,
    CloudBackend,
    ObjectMetadata,
    Payload,
    Put,
    UploadSession,
    split,
)
from arrayfs.core.stores.http_objects import (
    DOCUMENT_BYTES,
    HttpBackend,
    error_for,
    foreign_reply,
    header_time_ns,
    iso_time_ns,
    range_header,
    redirected_away,
)
from arrayfs.core.stores.http_reply import Body, Reply
from arrayfs.core.stores.uploads import Upload

_DEFAULT_ENDPOINT = "https://storage.googleapis.com"
_LISTED_FIELDS = "items(name,size,generation,updated),prefixes,nextPageToken"
_PLAIN = re.compile(r"[A-Za-z0-9_./-]*")
_ATTRIBUTES = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
    "customTime",
    "kmsKeyName",
    "metadata",
    "storageClass",
)
_JSON = "application/json; charset=UTF-8"
_INCOMPLETE = 308
_CANCELLED = 499
_COPY_STEP_BYTES = 256 << 20


class GcsBackend(HttpBackend, CloudBackend):
    part_bytes = 32 * MiB  # Parts are large, since they go in turn and each costs a round trip.
    encoding_attribute = "contentEncoding"

    def __init__(
        self, bucket: str, root: str, endpoint: str | None, anonymous: bool, key_file: str | None
    ) -> None:
        super().__init__()
        self.url = f"gs://{bucket}/{root}".rstrip("/")
        self._bucket = bucket
        self.root = root
        emulator = None if endpoint else os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = endpoint or emulator or _DEFAULT_ENDPOINT
        if "://" not in endpoint:
            endpoint = f"http://{endpoint}"
        self.realm = self._endpoint = endpoint.rstrip("/").removesuffix("/storage/v1")
        self.objects_path = f"/storage/v1/b/{quote(bucket, safe='')}/o"
        self.lists_in_order = self._endpoint == _DEFAULT_ENDPOINT
        self._withholds_tokens = not anonymous and urlsplit(endpoint).scheme != "https"
        self._login = self._write_login = None
        # Like Google's own clients, we look for no credentials on behalf of an emulator.
        if not (anonymous or (emulator and self._withholds_tokens and not key_file)):
            self._login = _Login(self.url, key_file, "read_only", endpoint)
            self._write_login = _Login(self.url, key_file, "read_write", endpoint)

    def head(self, key: str, attempt: Attempt) -> ObjectMetadata:
        with self._get_object(self.url_for(self.path_of(key), {}), {}, key, attempt) as reply:
            item = self.document(reply, key)
        attributes = {name: item[name] for name in _ATTRIBUTES if item.get(name)}
        history = str(attributes.get("metadata", {}).get(HISTORY, ""))
        return ObjectMetadata(key, self.describe(item, key), history, attributes)

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        query = {"alt": "media", "ifGenerationMatch": pinned, "ifGenerationNotMatch": unless}
        # Unless we accept gzip, GCS unpacks an object stored so, and ignores the range.
        headers = {"Accept-Encoding": "gzip", **range_header(span)}
        url = self.url_for("/download" + self.path_of(key), query)
        with self._get_object(url, headers, key, attempt) as reply:
            generation = reply.headers.get("x-goog-generation", "")
            if reply.url != url and not generation:
                raise redirected_away(reply, self.locate(key))
            yield self._as_download(reply, key, generation, attempt)

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        query = {
            "prefix": self.root + prefix + stem,
            "delimiter": "/",
            "maxResults": str(limit),
            "pageToken": str(cursor or ""),
            "fields": _LISTED_FIELDS,
            "prettyPrint": "false",
        }
        url = self.url_for(self.objects_path, query)
        try:
            with self.request("GET", url, {}, prefix + stem, attempt) as reply:
                page = self.document(reply, prefix)
        except NotFound as error:
            raise StoreFailed(
                f"gs://{self._bucket}: no such bucket, or HTTP 404 came from something other than "
                "GCS, such as a proxy"
            ) from error
        except _Forbidden as error:
            raise CannotList(str(error)) from error
        if page and not page.keys() & {"kind", "items", "prefixes", "nextPageToken"}:
            raise self._not_gcs(prefix)
        skip = len(self.root + prefix)
        return Listing(
            {item["name"][skip:]: self.describe(item, prefix) for item in page.get("items") or ()},
            [folder[skip:-1] for folder in page.get("prefixes") or () if len(folder) > skip],
            page.get("nextPageToken") or None,
        )

    def session(self, put: Put) -> UploadSession:
        if isinstance(put.source, ObjectMetadata):
            return _Copy(self, put, put.source)
        kind = _Resumable if put.size > 2 * self.part_bytes else _Single
        return kind(self, put, put.source)

    def remove(self, key: str, expected: ObjectInfo, attempt: Attempt) -> None:
        url = self.url_for(self.path_of(key), {"ifGenerationMatch": expected.generation})
        with self.request("DELETE", url, {}, key, attempt):
            pass

    @contextmanager
    def request(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        key: str,
        attempt: Attempt,
        body: Body | None = None,
        accepted: Container[int] = (),
    ) -> Iterator[Reply]:
        """Any status but a success or one of `accepted` raises. Only reads follow redirects."""
        reads = method == "GET"
        if login := self._login if reads else self._write_login:
            login.sign(headers)
        with self._client.request(method, url, headers, attempt, follow=reads, body=body) as reply:
            self.clock_ns = header_time_ns(reply, "Date")
            successes = (200, 206, 416) if reads else (200, 201, 204)
            if reply.status not in successes and reply.status not in accepted:
                raise self._error_for(reply, key)
            yield reply

    @contextmanager
    def _get_object(
        self, url: str, headers: dict[str, str], key: str, attempt: Attempt
    ) -> Iterator[Reply]:
        """Raises NotFound only if GCS says so, or else if a listing lacks the object too.

        Emulators send a bare 404, and so does a proxy that has lost its route.
        """
        for _ in range(2):  # The object may have been created just before the listing.
            with self.request("GET", url, headers, key, attempt, None, (404, 410)) as reply:
                if reply.status not in (404, 410):
                    yield reply
                    return
                if not isinstance(error := self._error_for(reply, key), _UnexplainedNotFound):
                    raise error
            if not self._is_listed(key, attempt):
                raise error
        raise foreign_reply(reply, self.locate(key), "GCS")

    def _is_listed(self, key: str, attempt: Attempt) -> bool:
        folder, slash, name = key.rpartition("/")
        cursor = None
        while True:
            page = self.list(folder + slash, name, cursor, 1000, attempt)
            if name in page.objects or page.cursor is None:
                return name in page.objects
            cursor = page.cursor

    def path_of(self, key: str) -> str:
        return f"{self.objects_path}/{_escape(self.root + key)}"

    def url_for(self, path: str, query: Mapping[str, str]) -> str:
        text = "&".join([f"{name}={_escape(value)}" for name, value in query.items() if value])
        return f"{self._endpoint}{path}?{text}"

    def _error_for(self, reply: Reply, key: str) -> Exception:
        detail = reply.read(4096).decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            detail = str(json.loads(detail)["error"]["message"])
        if reply.status == 404 and "bucket does not exist" in detail:
            return self._no_bucket()
        if reply.status == 400 and "match calculated CRC32C" in detail:
            return NotApplied("the data was damaged on its way")
        error = error_for(reply, self.locate(key), detail)
        if isinstance(error, NotFound) and "No such object" not in detail:
            return _UnexplainedNotFound(str(error))
        if isinstance(error, Denied):
            note = (
                "; Google's tokens are not sent over plain http" if self._withholds_tokens else ""
            )
            return _Forbidden(f"{error}{note}")
        return error

    def _no_bucket(self) -> StoreFailed:
        # With NotFound, the chunks of a deleted bucket would read as fill values.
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
    """The server refused. A plain `Denied` means that we had no credentials to send."""


class _UnexplainedNotFound(NotFound):
    """A 404 that is not in the words of GCS."""


class _Login:
    """Finds credentials at the first request, so that the search runs under its deadline."""

    def __init__(self, subject: str, key_file: str | None, access: str, endpoint: str) -> None:
        self._origin = urlsplit(endpoint)[:2]
        self._subject = subject
        self._access = access
        self._key_file = key_file
        self._lock = threading.Lock()
        self._credentials: Any = None

    def sign(self, headers: dict[str, str]) -> None:
        from google.auth.exceptions import TransportError

        with self._lock:
            self._credentials = self._credentials or self._find()
        if self._origin[0] != "https" and not self._is_issued_by_endpoint():
            return  # Whoever saw the token on its way could use it at Google.
        try:
            self._credentials.apply(headers)
        except TransportError as error:
            raise Transient("cannot reach the server that issues access tokens") from error
        except Exception as error:
            raise Denied(f"{self._subject}: the credentials were refused: {error}") from error
        if token := headers.pop("authorization", None):
            headers["Authorization"] = token

    def _is_issued_by_endpoint(self) -> bool:
        """Whether the key is a test server's own, so that its tokens open nothing else."""
        issuer: str = getattr(self._credentials.credentials, "_token_uri", None) or ""
        return urlsplit(issuer)[:2] == self._origin

    def _find(self) -> Any:
        from gcsfs.credentials import GoogleCredentials

        # gcsfs would take a missing file's name for a token, and send it to Google.
        if self._key_file and not os.path.isfile(self._key_file):
            raise Denied(f"{self._subject}: no credentials file {self._key_file}")
        try:
            # We name the method, because the default one silently falls back to anonymous access.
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


class _GcsSession(UploadSession):
    """GCS checks each uploaded object against the CRC-32C that we send with it."""

    def __init__(self, backend: GcsBackend, put: Put) -> None:
        self._backend = backend
        self._put = put
        self._name = backend.locate(put.key)
        self._object_name = backend.root + put.key
        self._crc = ""
        self._attributes: dict[str, Any] = dict(put.attributes)
        self._content_type = self._attributes.get("contentType", "application/octet-stream")
        # GCS reports the version of a key, but takes only the key itself.
        self._kms_key = self._attributes.pop("kmsKeyName", "").partition("/cryptoKeyVersions/")[0]
        self._condition = {}
        if isinstance(put.expected, ObjectInfo):
            self._condition = {"ifGenerationMatch": put.expected.generation}
        elif put.expected is Condition.ABSENT:
            self._condition = {"ifGenerationMatch": "0"}

    def _resource(self, **fields: str) -> bytes:
        attributes: dict[str, Any] = {**self._attributes, **fields}
        metadata = {**attributes.get("metadata", {}), HISTORY: self._put.history}
        return json.dumps({**attributes, "name": self._object_name, "metadata": metadata}).encode()

    def _checksum(self, attempt: Attempt) -> str:
        from arrayfs.core.codecs.checksums import crc32c

        body = self._put.source
        assert isinstance(body, Upload)
        if not self._crc:
            crc = 0
            for piece in body.pieces():
                crc = crc32c(piece, crc)
                attempt.progress()
            self._crc = base64.b64encode(crc.to_bytes(4)).decode()
        return self._crc

    def _stored(self, reply: Reply) -> ObjectInfo:
        key = self._put.key
        item = self._backend.document(reply, key)
        info = self._backend.describe(item, key)
        # An emulator may store whatever arrives without checking it, so we check its reply.
        if info.size != self._put.size or (item.get("crc32c") or self._crc) != self._crc:
            raise StoreFailed(f"{self._name}: the store now holds other bytes than were sent")
        return info

    def _upload_url(self, kind: str) -> str:
        # The name is in the resource too, but some emulators look only here.
        query = {"uploadType": kind, "name": self._object_name, **self._condition}
        query["kmsKeyName"] = self._kms_key
        return self._backend.url_for("/upload" + self._backend.objects_path, query)


class _Single(_GcsSession):
    def __init__(self, backend: GcsBackend, put: Put, body: Upload) -> None:
        super().__init__(backend, put)
        self._payload = Payload(body, range(body.size))

    def commit(self, attempt: Attempt) -> ObjectInfo:
        boundary = os.urandom(16).hex()
        head = b"%b%b%b" % (
            f"--{boundary}\r\nContent-Type: {_JSON}\r\n\r\n".encode(),
            self._resource(crc32c=self._checksum(attempt)),
            f"\r\n--{boundary}\r\nContent-Type: {self._content_type}\r\n\r\n".encode(),
        )
        tail = f"\r\n--{boundary}--".encode()
        pieces = itertools.chain([head], self._payload.stream(attempt), [tail])
        body = Body(len(head) + self._put.size + len(tail), pieces)
        url = self._upload_url("multipart")
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        with self._backend.request("POST", url, headers, self._put.key, attempt, body) as reply:
            return self._stored(reply)


class _Resumable(_GcsSession):
    """GCS takes the parts in order, and applies the condition when the last has arrived."""

    def __init__(self, backend: GcsBackend, put: Put, body: Upload) -> None:
        super().__init__(backend, put)
        *self.parts, last = split(body.size, backend.part_bytes)
        self._payloads = [Payload(body, span) for span in [*self.parts, last]]
        self._url = ""
        self._held: int | None = 0
        """How many bytes GCS has received, or None after a failure, when it must be asked."""

    def begin(self, attempt: Attempt) -> None:
        url = self._upload_url("resumable")
        headers = {"Content-Type": _JSON, "X-Upload-Content-Length": str(self._put.size)}
        body = Body.of(self._resource(crc32c=self._checksum(attempt)))
        with self._backend.request("POST", url, headers, self._put.key, attempt, body) as reply:
            session = urlsplit(reply.headers.get("Location", ""))
        if not (session.query or session.path):
            raise StoreFailed(f"{self._name}: no upload was started")
        if not attempt.abandoned:
            # We keep our own host whatever the reply names, because credentials are sent to it.
            ours = urlsplit(url)
            path = ours.path if session.query else session.path
            self._url = ours._replace(path=path, query=session.query).geturl()

    def send(self, part: int, attempt: Attempt) -> None:
        self._send(part, attempt)

    def commit(self, attempt: Attempt) -> ObjectInfo:
        if stored := self._send(len(self.parts), attempt):
            return stored
        raise Transient("the upload was not completed")

    def abort(self, attempt: Attempt) -> None:
        if self._url:
            key, fine = self._put.key, (_CANCELLED,)
            with (
                suppress(NotFound),
                self._backend.request("DELETE", self._url, {}, key, attempt, Body.of(b""), fine),
            ):
                pass

    def _send(self, part: int, attempt: Attempt) -> ObjectInfo | None:
        payload, size = self._payloads[part], self._put.size
        span = payload.span
        held, self._held = self._held, None
        answer = self._ask(f"*/{size}", Body.of(b""), attempt) if held is None else held
        while isinstance(answer, int) and answer < span.stop:
            if answer < span.start:
                raise StoreFailed(f"{self._name}: GCS lost a part")
            body = Body(span.stop - answer, payload.stream(attempt, answer - span.start))
            where, before = f"{answer}-{span.stop - 1}/{size}", answer
            answer = self._ask(where, body, attempt)
            if answer == before:
                raise Transient("the store kept nothing of a part")
        if isinstance(answer, ObjectInfo):
            return answer
        if not attempt.abandoned:
            self._held = answer
        return None

    def _ask(self, where: str, body: Body, attempt: Attempt) -> int | ObjectInfo:
        """How many bytes GCS has now, or the finished object."""
        key, headers = self._put.key, {"Content-Range": f"bytes {where}"}
        try:
            with self._backend.request(
                "PUT", self._url, headers, key, attempt, body, (_INCOMPLETE,)
            ) as reply:
                if reply.status != _INCOMPLETE:
                    return self._stored(reply)
                last = reply.headers.get("Range", "").rpartition("-")[2]
                return int(last) + 1 if last.isdecimal() else 0
        except NotFound as error:
            raise StoreFailed(f"{self._name}: GCS dropped the upload") from error


class _Copy(_GcsSession):
    def __init__(self, backend: GcsBackend, put: Put, source: ObjectMetadata) -> None:
        super().__init__(backend, put)
        self._source = source
        self._resume = ""

    def commit(self, attempt: Attempt) -> ObjectInfo:
        backend, key = self._backend, self._put.key
        target = backend.path_of(key).removeprefix("/storage/v1")
        while True:
            query = {
                "ifSourceGenerationMatch": self._source.info.generation,
                "maxBytesRewrittenPerCall": str(_COPY_STEP_BYTES),
                "rewriteToken": self._resume,
                "destinationKmsKeyName": self._kms_key,
                **self._condition,
            }
            url = backend.url_for(f"{backend.path_of(self._source.key)}/rewriteTo{target}", query)
            body = Body.of(self._resource())
            with backend.request("POST", url, {"Content-Type": _JSON}, key, attempt, body) as reply:
                state = backend.document(reply, key)
            if state.get("done") or not state.get("rewriteToken"):
                return backend.describe(state.get("resource", {}), key)
            self._resume = state["rewriteToken"]
            attempt.progress()
