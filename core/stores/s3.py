"""Amazon S3 and its look-alikes, with botocore's credentials and signatures."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from arrayfs.core.base.errors import CannotList, Changed, Denied, NotFound, StoreFailed
from arrayfs.core.stores.backend import (
    Attempt,
    Declined,
    Download,
    Listing,
    ObjectInfo,
    Span,
    Transient,
)
from arrayfs.core.stores.cloud import CloudBackend, Head, Put, Session
from arrayfs.core.stores.http_client import HttpClient, Reply
from arrayfs.core.stores.http_objects import (
    DOCUMENT_BYTES,
    as_download,
    content_length,
    header_time_ns,
    iso_time_ns,
    range_header,
    refusal,
)
from arrayfs.core.stores.http_reply import Body
from arrayfs.core.stores.s3_writes import HISTORY_HEADER, S3Session

_REGION = re.compile(r"[a-z0-9-]+")
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]*")
_BAD_LOGIN = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_TRY_AGAIN = {"BadDigest", "ConditionalRequestConflict", "SlowDown"}
_LABELS = re.compile(r"content-(type|encoding|language|disposition)|cache-control|x-amz-meta-.*")


class S3Backend(CloudBackend):
    def __init__(
        self, bucket: str, root: str, endpoint: str | None, anonymous: bool, key_file: str | None
    ) -> None:
        self.url = f"s3://{bucket}/{root}".rstrip("/")
        self._bucket = bucket
        self._root = root
        environment = os.environ.get
        self._endpoint = (
            endpoint or environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL")
        )
        self.realm = self._endpoint or ""
        self._region = environment("AWS_REGION") or environment("AWS_DEFAULT_REGION") or "us-east-1"
        self._login = None if anonymous else _Login(self.url, key_file)
        self._client = HttpClient()

    def head(self, key: str, attempt: Attempt) -> Head:
        with self._request("HEAD", self._root + key, {}, {}, key, attempt) as reply:
            size = content_length(reply)
            if size is None:
                raise StoreFailed(f"{self.locate(key)}: the store does not give its size")
        info = ObjectInfo(size, _generation(reply.headers.get("ETag")), header_time_ns(reply))
        labels = {name: value for name, value in reply.headers.items() if _LABELS.fullmatch(name)}
        return Head(key, info, labels.get(HISTORY_HEADER, ""), labels)

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        headers = range_header(span)
        if pinned:
            headers["If-Match"] = f'"{pinned}"'
        if unless:
            headers["If-None-Match"] = f'"{unless}"'
        with self._request("GET", self._root + key, {}, headers, key, attempt) as reply:
            generation = _generation(reply.headers.get("ETag"))
            yield as_download(
                reply, self.locate(key), generation, lambda: self.stat(key, attempt).size
            )

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        query = {
            "list-type": "2",
            "prefix": self._root + prefix + stem,
            "delimiter": "/",
            "max-keys": str(limit),
            "encoding-type": "url",  # XML cannot hold every key.
        }
        if cursor:
            query["continuation-token"] = str(cursor)
        with self._request("GET", "", query, {}, prefix + stem, attempt) as reply:
            page = _parse(reply.read(DOCUMENT_BYTES))
        if not page.tag.endswith("ListBucketResult"):
            raise StoreFailed(f"{self.locate(prefix)}: the endpoint does not answer as S3 does")
        decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
        skip = len(self._root + prefix)
        objects = {
            decode(item.findtext("{*}Key", ""))[skip:]: ObjectInfo(
                int(item.findtext("{*}Size", "0")),
                _generation(item.findtext("{*}ETag")),
                # Whole seconds, which is all that a HEAD gives.
                iso_time_ns(item.findtext("{*}LastModified")) // 10**9 * 10**9,
            )
            for item in page.iterfind("{*}Contents")
        }
        folders = page.iterfind("{*}CommonPrefixes/{*}Prefix")
        more = page.findtext("{*}IsTruncated") == "true"
        return Listing(
            objects,
            [decode(folder.text or "")[skip:-1] for folder in folders],
            page.findtext("{*}NextContinuationToken") if more else None,
        )

    def session(self, put: Put) -> Session:
        return S3Session(self, put)

    def remove(self, key: str, expected: ObjectInfo, attempt: Attempt) -> None:
        self.send("DELETE", key, {}, {"If-Match": f'"{expected.generation}"'}, attempt)

    def path_of(self, key: str) -> str:
        return quote(f"/{self._bucket}/{self._root}{key}", errors="surrogateescape")

    def send(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        headers: dict[str, str],
        attempt: Attempt,
        body: Body | None = None,
    ) -> tuple[Reply, ElementTree.Element]:
        """A request that changes something, with the document that answers it."""
        with self._request(method, self._root + key, query, headers, key, attempt, body) as reply:
            document, scratch = bytearray(), memoryview(bytearray(4096))
            while len(document) < DOCUMENT_BYTES and (count := reply.readinto(scratch)):
                document += scratch[:count]
                if document.isspace():  # What S3 sends while it works on a slow request.
                    attempt.progress()
        answer = _parse(bytes(document).lstrip())
        if answer.tag == "Error":  # By then it has sent its status.
            if (code := answer.findtext("Code", "")) == "PreconditionFailed":
                raise Changed
            raise Transient(code)
        return reply, answer

    def close(self) -> None:
        self._client.close()

    def _bucket_url(self, region: str) -> str:
        if self._endpoint:
            return f"{self._endpoint.rstrip('/')}/{quote(self._bucket)}"
        if _HOST_LABEL.fullmatch(self._bucket):
            return f"https://{self._bucket}.s3.{region}.amazonaws.com"
        return f"https://s3.{region}.amazonaws.com/{quote(self._bucket)}"

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        headers: dict[str, str],
        key: str,
        attempt: Attempt,
        body: Body | None = None,
    ) -> Iterator[Reply]:
        region = self._region
        url = f"{self._bucket_url(region)}/{quote(path, errors='surrogateescape')}"
        if query:
            url += "?" + urlencode(query, errors="surrogateescape", quote_via=quote)
        if self._login:
            headers = self._login.sign(method, url, headers, region)
        with self._client.request(method, url, headers, attempt, follow=False, body=body) as reply:
            if reply.status not in (200, 204, 206, 416):
                raise self._refusal(reply, key, region, listing="list-type" in query)
            yield reply

    def _refusal(self, reply: Reply, key: str, region: str, listing: bool) -> Exception:
        body = _parse(reply.read(16384))
        code = body.findtext("Code", "")
        home = reply.headers.get("x-amz-bucket-region") or body.findtext("Region", "")
        if reply.status in (301, 307, 400) and home != region and _REGION.fullmatch(home):
            self._region = home
            return Declined(f"the bucket is in {home}")
        if code in _TRY_AGAIN:
            return Declined(code)
        if code == "RequestTimeout":
            return Transient(code)
        error = refusal(reply, self.locate(key), f"{code} {body.findtext('Message', '')}".strip())
        if isinstance(error, NotFound) and (listing or code == "NoSuchBucket"):
            # Not NotFound: the chunks of a deleted bucket must not read as fill values.
            return StoreFailed(f"s3://{self._bucket}: no such bucket")
        if code in _BAD_LOGIN:
            return Denied(f"{self.locate(key)}: permission denied: bad credentials ({code})")
        return CannotList(str(error)) if listing and isinstance(error, Denied) else error


def _generation(etag: str | None) -> str:
    return (etag or "").strip('"')


def _parse(document: bytes) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(document)
    except ElementTree.ParseError:
        return ElementTree.Element("Unreadable")


class _Login:
    """Finds credentials at the first request, so that the search runs under its deadline."""

    def __init__(self, subject: str, key_file: str | None) -> None:
        self._subject = subject
        self._key_file = key_file
        self._lock = threading.Lock()
        self._credentials: Any = None

    def sign(self, method: str, url: str, headers: dict[str, str], region: str) -> dict[str, str]:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            with self._lock:
                self._credentials = self._credentials or self._find()
            keys = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            # Only the kind of error: a parser's message may quote the file.
            raise Denied(
                f"{self._subject}: cannot load the credentials ({type(error).__name__})"
            ) from error
        request = AWSRequest(method, url, headers)
        if method in ("PUT", "POST"):  # The body is streamed, and Content-MD5 vouches for it.
            request.context["client_config"] = SimpleNamespace(
                s3={"payload_signing_enabled": False}
            )
        S3SigV4Auth(keys, "s3", region).add_auth(request)
        return dict(request.headers.items())

    def _find(self) -> Any:
        from botocore.credentials import SharedCredentialProvider
        from botocore.session import Session

        if self._key_file:
            profile = os.environ.get("AWS_PROFILE", "default")
            found = SharedCredentialProvider(self._key_file, profile).load()
            problem = f"no credentials for the profile {profile} in {self._key_file}"
        else:
            found = Session().get_credentials()
            problem = (
                "no credentials found: run `aws configure`, give --credentials FILE, "
                "or use --anonymous for a public bucket"
            )
        if found is None:
            raise Denied(f"{self._subject}: {problem}")
        return found
