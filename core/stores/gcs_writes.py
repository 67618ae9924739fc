"""Uploads and copies in GCS's JSON API. GCS checks each object against our CRC-32C."""

import base64
import itertools
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from arrayfs.core.base.errors import NotFound, StoreFailed
from arrayfs.core.stores.backend import Attempt, Condition, ObjectInfo, Transient, Upload
from arrayfs.core.stores.cloud import HISTORY, Head, Payload, Put, Session, split
from arrayfs.core.stores.http_reply import Body, Reply

if TYPE_CHECKING:
    from arrayfs.core.stores.gcs import GcsBackend

_JSON = "application/json; charset=UTF-8"
_INCOMPLETE = 308
_CANCELLED = 499
_COPY_STEP_BYTES = 256 << 20


def open_session(backend: "GcsBackend", put: Put) -> Session:
    if isinstance(put.source, Head):
        return _Copy(backend, put, put.source)
    kind = _Resumable if put.size > 2 * backend.part_bytes else _Single
    return kind(backend, put, put.source)


class _GcsSession(Session):
    def __init__(self, backend: "GcsBackend", put: Put) -> None:
        self._backend = backend
        self._put = put
        self._crc = ""
        self._condition = {}
        if isinstance(put.expected, ObjectInfo):
            self._condition = {"ifGenerationMatch": put.expected.generation}
        elif put.expected is Condition.ABSENT:
            self._condition = {"ifGenerationMatch": "0"}

    def _resource(self, labels: Mapping[str, Any]) -> bytes:
        metadata = {**labels.get("metadata", {}), HISTORY: self._put.history}
        name = self._backend.name_of(self._put.key)
        return json.dumps({**labels, "name": name, "metadata": metadata}).encode()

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
        # A look-alike may store whatever arrives, without a glance at our checksum.
        if info.size != self._put.size or (item.get("crc32c") or self._crc) != self._crc:
            raise StoreFailed(
                f"{self._backend.locate(key)}: the store now holds other bytes than were sent"
            )
        return info

    def _upload_url(self, kind: str) -> str:
        # The name is in the resource too, but some emulators look only here.
        name = self._backend.name_of(self._put.key)
        return self._backend.upload_url({"uploadType": kind, "name": name, **self._condition})


class _Single(_GcsSession):
    def __init__(self, backend: "GcsBackend", put: Put, body: Upload) -> None:
        super().__init__(backend, put)
        self._payload = Payload(body, range(body.size))

    def commit(self, attempt: Attempt) -> ObjectInfo:
        boundary = os.urandom(16).hex()
        head = b"%b%b%b" % (
            f"--{boundary}\r\nContent-Type: {_JSON}\r\n\r\n".encode(),
            self._resource({"crc32c": self._checksum(attempt)}),
            f"\r\n--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n".encode(),
        )
        tail = f"\r\n--{boundary}--".encode()
        pieces = itertools.chain([head], self._payload.stream(attempt), [tail])
        body = Body(len(head) + self._put.size + len(tail), pieces)
        url = self._upload_url("multipart")
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        with self._backend.send("POST", url, headers, self._put.key, attempt, body) as reply:
            return self._stored(reply)


class _Resumable(_GcsSession):
    """GCS takes the parts in order, and applies the condition when the last has arrived."""

    def __init__(self, backend: "GcsBackend", put: Put, body: Upload) -> None:
        super().__init__(backend, put)
        *self.parts, last = split(body.size, backend.part_bytes)
        self._payloads = [Payload(body, span) for span in [*self.parts, last]]
        self._url = ""
        self._held: int | None = 0
        """How many bytes GCS has; None after a failure."""

    def begin(self, attempt: Attempt) -> None:
        url = self._upload_url("resumable")
        headers = {"Content-Type": _JSON, "X-Upload-Content-Length": str(self._put.size)}
        body = Body.of(self._resource({"crc32c": self._checksum(attempt)}))
        with self._backend.send("POST", url, headers, self._put.key, attempt, body) as reply:
            session = urlsplit(reply.headers.get("Location", ""))
        if not (session.query or session.path):
            raise StoreFailed(f"{self._backend.locate(self._put.key)}: no upload was started")
        if not attempt.abandoned:
            # On our own endpoint whatever it says, as the credentials go along.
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
                self._backend.send("DELETE", self._url, {}, key, attempt, Body.of(b""), fine),
            ):
                pass

    def _send(self, part: int, attempt: Attempt) -> ObjectInfo | None:
        payload, size = self._payloads[part], self._put.size
        span = payload.span
        held, self._held = self._held, None
        answer = self._ask(f"*/{size}", Body.of(b""), attempt) if held is None else held
        while isinstance(answer, int) and answer < span.stop:
            if answer < span.start:
                raise StoreFailed(f"{self._backend.locate(self._put.key)}: GCS lost a part")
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
            with self._backend.send(
                "PUT", self._url, headers, key, attempt, body, (_INCOMPLETE,)
            ) as reply:
                if reply.status != _INCOMPLETE:
                    return self._stored(reply)
                last = reply.headers.get("Range", "").rpartition("-")[2]
                return int(last) + 1 if last.isdecimal() else 0
        except NotFound as error:
            raise StoreFailed(f"{self._backend.locate(key)}: GCS dropped the upload") from error


class _Copy(_GcsSession):
    def __init__(self, backend: "GcsBackend", put: Put, source: Head) -> None:
        super().__init__(backend, put)
        self._source = source
        self._resume = ""

    def commit(self, attempt: Attempt) -> ObjectInfo:
        backend, key = self._backend, self._put.key
        while True:
            query = {
                "ifSourceGenerationMatch": self._source.info.generation,
                "maxBytesRewrittenPerCall": str(_COPY_STEP_BYTES),
                "rewriteToken": self._resume,
                **self._condition,
            }
            url = backend.copy_url(self._source.key, key, query)
            body = Body.of(self._resource(self._source.labels))
            with backend.send("POST", url, {"Content-Type": _JSON}, key, attempt, body) as reply:
                state = backend.document(reply, key)
            if state.get("done") or not state.get("rewriteToken"):
                return backend.describe(state.get("resource", {}), key)
            self._resume = state["rewriteToken"]
            attempt.progress()
