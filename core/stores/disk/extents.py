"""What the disk cache holds: extents, which are byte ranges of objects, evicted in LRU order.

Readers' ranges differ from run to run, so a read is pieced together from whichever extents cover
it. Extents never overlap, and all those of one object are of one generation. Every method blocks.
"""

import fcntl
import logging
import os
import sqlite3
import struct
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from isal.isal_zlib import crc32  # Several times as fast as our CRC-32C, and it frees the GIL.

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.stores.backend import ObjectInfo, Span
from arrayfs.core.stores.disk.index import Index

log = logging.getLogger(__name__)

_EXTENT_BYTES = 8 * MiB
_BLOCK = 256 * KiB  # Each block of an extent has a checksum of its own.
_PAGE = 4 * KiB
_ROW_BYTES = 400
_RESERVED_BYTES = 1 * MiB  # For the index's log and the folders.
_UNSAVED_USES = 256

_OVERLAPPING = """
SELECT id, start, stop, checksums FROM extents
WHERE name = :name AND realm = :realm AND start < :stop AND stop > :start AND start >= (
    SELECT coalesce(max(start), 0) FROM extents
    WHERE name = :name AND realm = :realm AND start <= :start
) ORDER BY start
"""


class Address(NamedTuple):
    name: bytes
    """The object's full URL, so that sources that overlap share their entries."""
    realm: str


class Version(NamedTuple):
    info: ObjectInfo
    gzipped: bool

    def identity(self, address: Address) -> bytes:
        return ascii((*address, self.info.generation, self.info.size, self.gzipped)).encode()


@dataclass(frozen=True, slots=True)
class Found:
    version: Version
    data: memoryview
    """A buffer as long as the read. The part that is `missing` has yet to be filled."""
    wanted: range
    missing: range


class Extents:
    def __init__(self, directory: str, capacity: int) -> None:
        self.index = Index(directory)
        self.capacity = capacity
        self.damaged = 0
        self.used = 0
        """The bytes that all processes had in the cache when this one last wrote."""
        self._uses: dict[int, float] = {}

    def read(self, address: Address, span: Span, generation: str, limit: int) -> Found | None:
        """The cached bytes of `span`. If `generation` is given, no other version will do."""
        with self.index.open() as index:
            version = _version(index, address)
            if version is None or generation not in ("", version.info.generation):
                return None
            wanted = span.within(version.info.size)
            rows = _overlapping(index, address, wanted)
        if not rows or not 0 < len(wanted) <= limit:
            return None
        data, identity = allocate(len(wanted)).data, version.identity(address)
        good = []
        for extent, start, stop, sums in rows:
            part = range(max(start, wanted.start), min(stop, wanted.stop))
            out = data[part.start - wanted.start : part.stop - wanted.start]
            if self._read_extent(extent, range(start, stop), sums, identity, part.start, out):
                good.append(part)
                self._uses[extent] = time.time()
        if len(self._uses) >= _UNSAVED_USES:
            with suppress(sqlite3.Error):
                self.trim()
        gaps = _gaps(wanted, good)
        missing = range(gaps[0].start, gaps[-1].stop) if gaps else range(0)
        return None if missing == wanted else Found(version, data, wanted, missing)

    def write(self, address: Address, version: Version, start: int, data: Bytes) -> None:
        step = min(_EXTENT_BYTES, self.capacity // 4)
        if len(data) <= self.capacity - _RESERVED_BYTES:  # Otherwise its end would evict its start.
            for at in range(0, len(data), step):
                self._write_extents(address, version, start + at, memoryview(data)[at : at + step])

    def trim(self) -> None:
        """Note which extents were used, and evict down to the capacity."""
        with self.index.open(writing=True) as index:
            self._make_room(index, 0)

    def drop(self, address: Address, *, below: bool = False) -> None:
        """Remove an object, and with `below` also all in the folder of that name."""
        query = "SELECT id FROM extents WHERE name >= ? AND name < ? AND realm = ? LIMIT 256"
        folder = address.name.rstrip(b"/")
        bounds = [(address.name, address.name + b"\0"), (folder + b"/", folder + b"0")]
        for low, high in bounds[: 1 + below]:
            rows: list[Any] = [None]
            while rows:  # In batches, so that other processes get their turn.
                with self.index.open(writing=True) as index:
                    rows = index.execute(query, [low, high, address.realm]).fetchall()
                    self._remove(index, [extent for (extent,) in rows])

    def _read_extent(
        self, extent: int, held: range, sums: bytes, identity: bytes, start: int, out: memoryview
    ) -> bool:
        path = self.index.path_of(extent)
        try:
            with open(path, "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if _read_checked(file.fileno(), held, sums, identity, start, out):
                    return True
            cause = "it does not match its checksums"
        except BlockingIOError:
            return False  # It is still being written.
        except FileNotFoundError:
            cause = ""  # Evicted just now.
        except OSError as error:
            cause = str(error.strerror)
        if cause:
            self.damaged += 1
            log.warning("%s in the disk cache is damaged (%s); fetching it again", path, cause)
        with self.index.open(writing=True) as index:
            self._remove(index, [extent])
        return False

    def _write_extents(
        self, address: Address, version: Version, start: int, data: memoryview
    ) -> None:
        whole, identity = range(start, start + len(data)), version.identity(address)
        info, generation = version.info, version.info.generation.encode(errors="surrogatepass")
        sums = {whole: _checksums([data], identity, start)}  # This is done outside the lock.
        files = []
        with ExitStack() as opened:
            with self.index.open(writing=True) as index:
                known = _version(index, address)
                if known and known.identity(address) != identity:
                    old = _overlapping(index, address, range(known.info.size))
                    self._remove(index, [row[0] for row in old])
                held = [range(row[1], row[2]) for row in _overlapping(index, address, whole)]
                for gap in _gaps(whole, held):
                    part = data[gap.start - start : gap.stop - start]
                    checksums = sums.get(gap) or _checksums([part], identity, gap.start)
                    charged = len(gap) + -len(gap) % _PAGE + 3 * len(address.name) + _ROW_BYTES
                    self._make_room(index, charged)
                    about = (generation, info.size, info.mtime_ns, version.gzipped)
                    extent = index.execute(
                        "INSERT INTO extents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                        (*address, gap.start, gap.stop, *about, checksums, charged, time.time()),
                    ).lastrowid
                    assert extent is not None
                    # The file is made before the commit, so whoever evicts the row can delete it.
                    descriptor = self._create(extent)
                    opened.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    files.append((extent, descriptor, part))
            try:
                for _, descriptor, part in files:
                    while part:
                        part = part[os.write(descriptor, part) :]
            except OSError:
                with self.index.open(writing=True) as index:
                    self._remove(index, [extent for extent, _, _ in files])
                raise

    def _create(self, extent: int) -> int:
        path, flags = self.index.path_of(extent), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            os.mkdir(os.path.dirname(path), 0o700)
            return os.open(path, flags, 0o600)

    def _make_room(self, index: sqlite3.Connection, size: int) -> None:
        if self._uses:
            uses, self._uses = self._uses, {}
            index.executemany(
                "UPDATE extents SET used = ? WHERE id = ?",
                [(when, extent) for extent, when in uses.copy().items()],
            )
        used, capacity = index.execute("SELECT charged, capacity FROM totals").fetchone()
        if capacity != self.capacity:
            index.execute("UPDATE totals SET capacity = ?", [self.capacity])
        excess, evicted = used + size + _RESERVED_BYTES - self.capacity, []
        if excess > 0:
            for extent, charged in index.execute("SELECT id, charged FROM extents ORDER BY used"):
                evicted.append(extent)
                if (excess := excess - charged) <= 0:
                    break
            self._remove(index, evicted)
        self.used = max(0, excess + self.capacity - _RESERVED_BYTES)

    def _remove(self, index: sqlite3.Connection, extents: Iterable[int]) -> None:
        for extent in extents:
            with suppress(FileNotFoundError):
                os.unlink(self.index.path_of(extent))
            index.execute("DELETE FROM extents WHERE id = ?", [extent])


def _version(index: sqlite3.Connection, address: Address) -> Version | None:
    row = index.execute(
        "SELECT size, generation, mtime_ns, gzipped FROM extents "
        "WHERE name = ? AND realm = ? LIMIT 1",
        address,
    ).fetchone()
    if row is None:
        return None
    return Version(ObjectInfo(row[0], row[1].decode(errors="surrogatepass"), row[2]), bool(row[3]))


def _overlapping(index: sqlite3.Connection, address: Address, part: range) -> list[Any]:
    bounds = {"start": part.start, "stop": part.stop}
    return index.execute(_OVERLAPPING, address._asdict() | bounds).fetchall()


def _gaps(whole: range, held: Sequence[range]) -> list[range]:
    """What the sorted parts `held` leave of `whole`."""
    starts = [whole.start, *(part.stop for part in held)]
    stops = [*(part.start for part in held), whole.stop]
    return [gap for gap in map(range, starts, stops) if gap]


def _checksums(parts: Sequence[Bytes], identity: bytes, offset: int) -> bytes:
    """A checksum for each block of the joined `parts`, which lie at `offset` in `identity`.

    Both go into every checksum, so the right bytes of another place or version do not pass.
    """
    seed = crc32(identity)
    sums: list[int] = []
    position = 0
    for whole in parts:
        part = memoryview(whole)
        while part:
            if position % _BLOCK == 0:
                sums.append(crc32(struct.pack("<Q", offset + position), seed))
            taken = part[: _BLOCK - position % _BLOCK]
            sums[-1] = crc32(taken, sums[-1])
            part, position = part[len(taken) :], position + len(taken)
    return struct.pack(f"<{len(sums)}I", *sums)


def _read_checked(
    descriptor: int, held: range, stored: bytes, identity: bytes, start: int, out: memoryview
) -> bool:
    """Fill `out` with the object's bytes from `start`, out of a file that holds `held` of them."""
    skip, stop = start - held.start, start - held.start + len(out)
    first, last = skip - skip % _BLOCK, min(len(held), stop + -stop % _BLOCK)
    parts = [memoryview(bytearray(skip - first)), out, memoryview(bytearray(last - stop))]
    if os.preadv(descriptor, parts, first) != last - first:
        return False
    expected = stored[first // _BLOCK * 4 : -(-last // _BLOCK) * 4]
    return _checksums(parts, identity, held.start + first) == expected
