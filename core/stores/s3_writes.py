"""Uploads and copies in S3. It checks each request against our MD5, as look-alikes can too."""

import base64
import hashlib
from contextlib import suppress
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from arrayfs.core.base.errors import NotFound, StoreFailed
from arrayfs.core.stores.backend import Attempt, Condition, ObjectInfo
from arrayfs.core.stores.cloud import HISTORY, Head, Payload, Put, Session, split
from arrayfs.core.stores.http_objects import header_time_ns
from arrayfs.core.stores.http_reply import Body

if TYPE_CHECKING:
    from arrayfs.core.stores.s3 import S3Backend

HISTORY_HEADER = f"x-amz-meta-{HISTORY}"
_MOST_PARTS = 10_000


class S3Session(Session):
    parts_at_once = 8

    def __init__(self, backend: "S3Backend", put: Put) -> None:
        self._backend = backend
        self._put = put
        self._name = backend.locate(put.key)
        if put.size > 2 * backend.part_bytes:
            self.parts = split(put.size, max(backend.part_bytes, -(-put.size // _MOST_PARTS)))
        self._payloads: dict[range, Payload] = {}
        self._etags: dict[int, str] = {}
        self._upload = ""
        self._labels = {"content-type": "application/octet-stream"}
        if isinstance(put.source, Head):
            self._labels |= {name: str(value) for name, value in put.source.labels.items()}
        self._labels[HISTORY_HEADER] = put.history
        self._condition = {}
        if isinstance(put.expected, ObjectInfo):
            self._condition = {"If-Match": f'"{put.expected.generation}"'}
        elif put.expected is Condition.ABSENT:
            self._condition = {"If-None-Match": "*"}

    def begin(self, attempt: Attempt) -> None:
        key, body = self._put.key, Body.of(b"")
        _, started = self._backend.send("POST", key, {"uploads": ""}, self._labels, attempt, body)
        if not (upload := started.findtext("{*}UploadId")):
            raise StoreFailed(f"{self._name}: no upload was started")
        if not attempt.abandoned:
            self._upload = upload

    def send(self, part: int, attempt: Attempt) -> None:
        query = {"partNumber": str(part + 1), "uploadId": self._upload}
        try:
            self._etags[part] = self._transfer(self.parts[part], query, {}, attempt).generation
        except NotFound as error:
            raise StoreFailed(f"{self._name}: the store dropped the upload") from error

    def commit(self, attempt: Attempt) -> ObjectInfo:
        if not self.parts:
            headers = self._labels | self._condition
            if isinstance(self._put.source, Head):
                headers["x-amz-metadata-directive"] = "REPLACE"
            return self._transfer(range(self._put.size), {}, headers, attempt)
        listed = "".join(
            f'<Part><PartNumber>{part + 1}</PartNumber><ETag>"{escape(etag)}"</ETag></Part>'
            for part, etag in sorted(self._etags.items())
        )
        body = Body.of(f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode())
        headers = {"Content-Type": "application/xml", **self._condition}
        return self._store("POST", {"uploadId": self._upload}, headers, body, attempt)

    def abort(self, attempt: Attempt) -> None:
        if self._upload:
            with suppress(NotFound):
                self._backend.send("DELETE", self._put.key, {"uploadId": self._upload}, {}, attempt)

    def _transfer(
        self, span: range, query: dict[str, str], headers: dict[str, str], attempt: Attempt
    ) -> ObjectInfo:
        source = self._put.source
        if isinstance(source, Head):
            headers["x-amz-copy-source"] = self._backend.path_of(source.key)
            headers["x-amz-copy-source-if-match"] = f'"{source.info.generation}"'
            if self.parts:
                headers["x-amz-copy-source-range"] = f"bytes={span.start}-{span.stop - 1}"
            return self._store("PUT", query, headers, Body.of(b""), attempt)
        digest = hashlib.md5(usedforsecurity=False)
        for piece in source.pieces(span):
            digest.update(piece)
        headers["Content-MD5"] = base64.b64encode(digest.digest()).decode()
        payload = self._payloads.setdefault(span, Payload(source, span))
        return self._store("PUT", query, headers, Body(len(span), payload.stream(attempt)), attempt)

    def _store(
        self,
        method: str,
        query: dict[str, str],
        headers: dict[str, str],
        body: Body,
        attempt: Attempt,
    ) -> ObjectInfo:
        reply, answer = self._backend.send(method, self._put.key, query, headers, attempt, body)
        if not (etag := answer.findtext("{*}ETag") or reply.headers.get("ETag")):
            raise StoreFailed(f"{self._name}: the endpoint does not answer as S3 does")
        return ObjectInfo(self._put.size, etag.strip('"'), header_time_ns(reply, "Date"))
