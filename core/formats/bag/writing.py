"""Appending to a bag on a local disk, such that a kill at any moment can be recovered from.

Data is written before the entry that points to it. A bag that is to have its index in its tail
keeps an `.idx` file until it is sealed. While that file exists it alone counts, so a tail can be
added or taken away without a moment at which the bag is unreadable.
"""

import os
import shutil
import struct
from collections.abc import Sequence
from pathlib import Path

from arrayfs.core.base.errors import Damaged
from arrayfs.core.formats.bag.bag import ENTRY


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


class StoredBag:
    """The state of a bag on disk. Creating this object changes no file."""

    def __init__(self, folder: Path, key: str, may_have_tail: bool) -> None:
        self.data, self.index = folder / f"{key}.bag", folder / f"{key}.idx"
        self.exists = self.data.exists()
        self.data_size = self.data.stat().st_size if self.exists else 0
        self.is_sealed = self.data_size > 0 and not self.index.exists()
        self.lists_starts = False
        self._table, self._start = self.index, 0
        if self.is_sealed:
            self._find_tail(may_have_tail)
        size = self._table.stat().st_size if self._table.exists() else 0
        self.length = (size - self._start) // ENTRY

    def _find_tail(self, is_allowed: bool) -> None:
        size = end = self.data_size
        if is_allowed and size >= ENTRY:
            end = int.from_bytes(_read(self.data, size - ENTRY, ENTRY), "little")
        if end > size - ENTRY or (size - end) % ENTRY:
            raise Damaged(f"{self.data}: it has no index, so writing cannot be resumed")
        self.lists_starts = not any(_read(self.data, end, ENTRY))
        self.data_size = end
        self._table, self._start = self.data, end + ENTRY * self.lists_starts

    def end(self, count: int) -> int:
        """The offset at which the first `count` records end."""
        if not count:
            return 0
        return int.from_bytes(
            _read(self._table, self._start + ENTRY * (count - 1), ENTRY), "little"
        )

    def record(self, number: int) -> bytes:
        start, end = self.end(number), self.end(number + 1)
        if not start <= end <= self.data_size:
            raise Damaged(f"{self._table}: the offsets of record {number} are impossible")
        return _read(self.data, start, end - start)

    def check(self, count: int) -> None:
        """Raise unless the first `count` records are there."""
        if count > self.length or self.end(count) > self.data_size:
            raise Damaged(f"{self.data}: it lacks some of its {count} records, so it is damaged")

    def unseal(self) -> None:
        if self.is_sealed:
            write_atomically(self.index, _read(self.data, self._start, ENTRY * self.length))


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


class BagWriter:
    def __init__(self, stored: StoredBag, count: int) -> None:
        """Goes on after the first `count` records; anything beyond them is dropped."""
        self.length = count
        self._size = stored.end(count)
        self._index_path = stored.index
        stored.data.parent.mkdir(parents=True, exist_ok=True)
        stored.unseal()
        self._index = stored.index.open("a+b")
        self._data = stored.data.open("ab")
        for file, size in (self._index, ENTRY * count), (self._data, self._size):
            if file.tell() != size:  # Truncating would change the version that readers have.
                file.truncate(size)

    def extend(self, records: Sequence[bytes]) -> None:
        ends = []
        for record in records:
            self._data.write(record)
            self._size += len(record)
            ends.append(self._size)
        self._data.flush()
        self._index.write(struct.pack(f"<{len(ends)}Q", *ends))
        self._index.flush()
        self.length += len(ends)

    def sync(self) -> None:
        os.fsync(self._data.fileno())
        os.fsync(self._index.fileno())

    def seal(self) -> None:
        """Move the index into the tail."""
        self._index.seek(0)
        if self._index.read(ENTRY) == bytes(ENTRY):
            self._data.write(bytes(ENTRY))  # Readers drop one leading zero.
        self._index.seek(0)
        shutil.copyfileobj(self._index, self._data)
        self._data.flush()
        os.fsync(self._data.fileno())
        self._index_path.unlink()

    def close(self) -> None:
        try:
            self._data.close()
        finally:
            self._index.close()
