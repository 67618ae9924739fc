"""The objects behind the server: files under a root folder, overlaid by objects in memory.

Changes go to memory only, under one lock, so a conditional upload is one comparison in `put`.
"""

import heapq
import io
import itertools
import os
import stat
import threading
import time
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

# File times advance in clock ticks, so a folder scanned this soon after a change may change again
# without showing it.
TICK_NS = 20_000_000


@dataclass(frozen=True)
class Blob:
    """One generation of an object."""

    name: str
    size: int
    generation: int
    updated: float
    content: bytes | str  # The bytes, or the path of the file that holds them.
    encoding: str | None = None

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return open(self.content, "rb")


@dataclass
class _Bucket:
    blobs: dict[str, Blob] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # Sorted.


class Storage:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root
        self._buckets: dict[str, _Bucket] = {}
        self._scans: dict[str, tuple[int, list[str]]] = {}
        self._generation = 0
        self._lock = threading.Lock()

    def create_bucket(self, bucket: str) -> None:
        self._buckets.setdefault(bucket, _Bucket())

    def has_bucket(self, bucket: str) -> bool:
        path = self._path(bucket)
        return bucket in self._buckets or (path is not None and os.path.isdir(path))

    def put(
        self,
        bucket: str,
        name: str,
        data: bytes,
        *,
        encoding: str | None = None,
        updated: float | None = None,
    ) -> Blob:
        """Store `data` as it is, under a new generation. `encoding` only labels it."""
        with self._lock:
            held = self._buckets.setdefault(bucket, _Bucket())
            self._generation = max(self._generation + 1, time.time_ns() // 1000)
            updated = time.time() if updated is None else updated
            blob = Blob(name, len(data), self._generation, updated, bytes(data), encoding)
            if name not in held.blobs:
                insort(held.names, name)
            held.blobs[name] = blob
            return blob

    def delete(self, bucket: str, name: str) -> bool:
        """Remove an object if `put` stored it. Files on disk are never touched."""
        with self._lock:
            held = self._buckets.get(bucket)
            if held is None or held.blobs.pop(name, None) is None:
                return False
            del held.names[bisect_left(held.names, name)]
            return True

    def get(self, bucket: str, name: str) -> Blob | None:
        if (held := self._buckets.get(bucket)) and (blob := held.blobs.get(name)):
            return blob
        if (path := self._path(f"{bucket}/{name}")) is None:
            return None
        try:
            info = os.stat(path)
        except OSError:
            return None
        if not stat.S_ISREG(info.st_mode):
            return None
        # Unlike mtime, ctime moves at every change and cannot be set back.
        return Blob(name, info.st_size, info.st_ctime_ns // 1000, info.st_mtime, path)

    def names(self, bucket: str, prefix: str, start: str, limit: int, *, fold: bool) -> list[str]:
        """The first `limit` names with `prefix`, from `start` on.

        With `fold`, names that have a slash after the prefix are cut after it and given once.
        """
        start = max(start, prefix)
        folder = prefix[: prefix.rfind("/") + 1]
        with self._lock:
            merged = heapq.merge(
                self._in_memory(bucket, prefix, start, fold),
                self._on_disk(bucket, folder, start, fold),
            )
            distinct = (name for name, _ in itertools.groupby(merged))
            matching = itertools.takewhile(lambda name: name.startswith(prefix), distinct)
            return list(itertools.islice(matching, limit))

    def _in_memory(self, bucket: str, prefix: str, start: str, fold: bool) -> Iterator[str]:
        names = self._buckets.get(bucket, _Bucket()).names
        index = bisect_left(names, start)
        while index < len(names):
            name = names[index]
            slash = name.find("/", len(prefix)) if fold and name.startswith(prefix) else -1
            if slash < 0:
                yield name
                index += 1
            else:
                yield name[: slash + 1]
                index = bisect_left(names, name[:slash] + "0")  # "0" follows "/".

    def _on_disk(self, bucket: str, folder: str, start: str, fold: bool) -> Iterator[str]:
        names = self._scan(bucket, folder)
        first = bisect_left(names, start)
        if first and (before := names[first - 1]).endswith("/") and start.startswith(before):
            rest = self._on_disk(bucket, before, start, False)
            if not fold:
                yield from rest
            elif any(rest):
                yield before
        for index in range(first, len(names)):
            if names[index].endswith("/") and not fold:
                yield from self._on_disk(bucket, names[index], start, False)
            else:
                yield names[index]

    def _scan(self, bucket: str, folder: str) -> list[str]:
        """A folder's entries in key order, kept until the folder changes."""
        path = self._path(f"{bucket}/{folder}"[:-1])
        if path is None or not os.path.isdir(path):
            return []
        changed = os.stat(path).st_ctime_ns
        if (known := self._scans.get(path)) and known[0] == changed:
            return known[1]
        settled = time.time_ns() - changed > TICK_NS
        names = sorted(folder + entry.name + "/" * entry.is_dir() for entry in os.scandir(path))
        if settled:
            self._scans[path] = changed, names
        return names

    def _path(self, relative: str) -> str | None:
        if self.root is None or "\0" in relative or {"", ".", ".."} & set(relative.split("/")):
            return None
        return f"{self.root}/{relative}"
