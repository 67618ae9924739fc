"""Objects in this process's memory. The executor reads them from a server on loopback."""

import functools
import itertools
import math
import os
import pickle
import re
import socketserver
import threading
import time
from collections.abc import Mapping
from email.utils import formatdate
from urllib.parse import unquote
from weakref import WeakValueDictionary

from arrayfs.core.base.errors import NotFound
from arrayfs.core.stores.backend import (
    Attempt,
    Backend,
    Change,
    Dialect,
    Listing,
    ObjectInfo,
    Route,
    Span,
    Transient,
    check_expected,
)

_numbers = itertools.count(1)
_backends = WeakValueDictionary()


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while head := b"".join(
            iter(lambda: self.rfile.readline().replace(b"\r\n", b"\n").lstrip(), b"")
        ):
            status, headers, body = self.answer(head.decode())
            lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]
            self.wfile.write("\r\n".join(lines).encode() + body)

    def answer(self, head):
        _, number, key = head.split()[1].split("/", 2)
        span = Span()
        if asked := re.search(r"Range: bytes=(\d*)-(\d*)", head):
            first, last = asked.groups()
            span = Span(int(first), int(last) + 1 if last else None) if first else Span(-int(last))
        try:
            data, info = _backends[int(number)].download(
                unquote(key, errors="surrogateescape"), span
            )
        except NotFound:
            return 404, [], b"<Code>NoSuchKey</Code>"
        except Transient:
            return 503, [], b""
        except Exception as error:
            return 400, [], pickle.dumps(error)
        headers = [
            f'ETag: "{info.generation}"',
            f"Last-Modified: {formatdate(info.mtime_ns / 1e9)}",
        ]
        if not (part := span.within(info.size)):
            return 416, [*headers, f"Content-Range: bytes */{info.size}"], b""
        stated = f"Content-Range: bytes {part.start}-{part[-1]}/{info.size}"
        return 206, [*headers, stated], bytes(data[part.start : part.stop])


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024

    def handle_error(self, *_):
        """A client that is cancelled hangs up."""


@functools.cache
def _server(process):
    server = _Server(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


class MemoryBackend(Backend):
    writable = True

    def __init__(self, objects: Mapping[str, bytes] | None = None) -> None:
        self.url = f"memory://{next(_numbers)}"
        self._objects: dict[str, tuple[bytes, ObjectInfo]] = {}
        self._writing = threading.Lock()
        for key, data in (objects or {}).items():
            self.put(key, data)

    def put(self, key: str, data: bytes) -> None:
        now = int(time.time()) * 10**9  # A reply tells no more than seconds.
        self._objects[key] = data, ObjectInfo(len(data), str(next(_numbers)), now)

    def delete(self, key: str) -> None:
        del self._objects[key]

    def apply(self, change: Change, attempt: Attempt) -> None:
        key = change.key
        data = b"".join(change.body.pieces()) if change.body else None
        with self._writing, attempt.interruptible(lambda: None):
            if change.applied:
                return
            found = self._objects.get(key)
            check_expected(self.locate(key), found[1] if found else None, change.expected)
            if change.origin:
                old, expected = change.origin
                moved = self._objects.get(old)
                check_expected(self.locate(old), moved[1] if moved else None, expected)
                data = self._objects.pop(old)[0]
            if data is not None:
                self.put(key, data)
                change.result = self._objects[key][1]
            elif found:
                self.delete(key)
            change.applied = True

    def stat(self, key: str, attempt: Attempt) -> ObjectInfo:
        return self._find(key)[1]

    def download(self, key: str, span: Span) -> tuple[bytes, ObjectInfo]:
        """The whole object, for a request of `span`. Tests override it to count, wait or fail."""
        return self._find(key)

    def configure(self, source) -> None:
        source.use_http(b"tests", b"", b"", b"", b"", b"")

    def route(self, attempt: Attempt) -> Route:
        _backends[id(self)] = self
        port = _server(os.getpid()).server_address[1]
        return Route(Dialect.S3, f"http://127.0.0.1:{port}/{id(self)}/", "", [], seconds=math.inf)

    def explain(self, key, tries, raw, label, attempt) -> None:
        raise pickle.loads(raw[3])

    def list(self, prefix: str, stem: str, cursor: object, limit: int, attempt: Attempt) -> Listing:
        found = {
            "".join(key[len(prefix) :].partition("/")[:2]): info
            for key, (_, info) in self._objects.copy().items()
            if key.startswith(prefix + stem)
        }
        names = sorted(name for name in found if cursor is None or name > str(cursor))
        page = names[:limit]
        return Listing(
            {name: found[name] for name in page if not name.endswith("/")},
            [name[:-1] for name in page if name.endswith("/")],
            page[-1] if len(names) > limit else None,
        )

    def _find(self, key: str) -> tuple[bytes, ObjectInfo]:
        try:
            return self._objects[key]
        except KeyError:
            raise NotFound(f"{self.locate(key)}: no such object") from None
