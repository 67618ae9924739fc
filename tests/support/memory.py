"""Objects in this process's memory."""

import io
import itertools
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from arrayfs.core.base.errors import NotFound
from arrayfs.core.stores.backend import (
    Attempt,
    Backend,
    Change,
    Download,
    Listing,
    ObjectInfo,
    Span,
    check_expected,
)

_numbers = itertools.count(1)


class MemoryBackend(Backend):
    writable = True

    def __init__(self, objects: Mapping[str, bytes] | None = None) -> None:
        self.url = f"memory://{next(_numbers)}"
        self._objects: dict[str, tuple[bytes, ObjectInfo]] = {}
        self._writing = threading.Lock()
        for key, data in (objects or {}).items():
            self.put(key, data)

    def put(self, key: str, data: bytes) -> None:
        self._objects[key] = data, ObjectInfo(len(data), str(next(_numbers)), time.time_ns())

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

    @contextmanager
    def download(
        self, key: str, span: Span, pinned: str, unless: str, attempt: Attempt
    ) -> Iterator[Download]:
        data, info = self._find(key)
        reader = io.BytesIO(data)
        start = reader.seek(span.within(info.size).start)
        yield Download(info.size, info.generation, info.mtime_ns, start, reader.readinto)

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
