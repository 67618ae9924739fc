"""A bucket with something of every kind, and the ways of reading it. Each checks every byte."""

import errno
import io
import mmap
import os
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import numpy as np
from numcodecs import Zstd

from scripts.scenarios import pattern
from scripts.scenarios.harness import FORK, MIB
from scripts.scenarios.pattern import WORD, Words, Wrong, content, expect
from scripts.scenarios.rig import Put

TTL = 2
LATE_SECONDS = 1  # The kernel's time for a name starts when it gets our answer.
SMALL_FILES, RECORDS, TENSORS, CHANGING_FILES = 200, 200, 8, 4
# Who owns the words of what.
LARGE, SMALL, RECORD, TENSOR, CHANGING, ARRAY = range(0, 6000, 1000)
ARRAYS = ("chunked", "sharded", "changing")


class Replaced(Exception):
    """ESTALE from an object that is being replaced, which is the right answer."""


class Library:
    """Make it before forking: the readers must share what `replace` notes."""

    def __init__(self, short: bool) -> None:
        self.large_files, self.large_bytes = (2, 3 * MIB) if short else (8, 32 * MIB)
        self.tensor_bytes = 64 << 10 if short else 2 * MIB
        self.chunks = (8, 16, 16) if short else (16, 32, 32)
        self.grid = (2, 2, 2) if short else (8, 8, 4)
        self._replaced_at = FORK.RawArray("d", 1 << 17)
        self._version = FORK.RawValue("i", 0)
        self.readings: list[Callable[[Path, Random], int]] = [
            self.stream_of_file,
            self.scattered_reads,
            self.mapped_file,
            self.small_file,
            self.listing,
            self.patch,
            self.stream_of_array,
            self.tensor,
            self.record,
            self.stream_of_records,
            self.changing_file,
            self.changing_array,
        ]

    def fill(self, put: Put) -> None:
        for number in range(self.large_files):
            put(f"large/{number}", content(LARGE + number, self.large_bytes))
        for number in range(SMALL_FILES):
            put(f"small/{number}", self._small(number))
        put("records.bag", pattern.bag([self._record(number) for number in range(RECORDS)]))
        size = self.tensor_bytes
        header = {
            f"t{n}": {"dtype": "U8", "shape": [size], "data_offsets": [n * size, (n + 1) * size]}
            for n in range(TENSORS)
        }
        put("model.safetensors", pattern.safetensors(header, content(TENSOR, TENSORS * size)))
        codecs = [pattern.LITTLE_ENDIAN, pattern.codec("zstd", level=1, checksum=False)]
        for name in "chunked", "changing":
            put(f"{name}/zarr.json", pattern.zarr_metadata(self._shape(name), self.chunks, codecs))
        for cell in np.ndindex(self.grid):
            put("chunked/c/{}/{}/{}".format(*cell), self._chunk("chunked", cell, 0))
        shards, codecs = [2 * n for n in self.chunks], [pattern.sharding(self.chunks, codecs)]
        put("sharded/zarr.json", pattern.zarr_metadata(self._shape("sharded"), shards, codecs))
        for shard in np.ndindex(*(count // 2 for count in self.grid)):
            cells = 2 * np.array(shard) + list(np.ndindex(2, 2, 2))
            parts = [self._chunk("sharded", tuple(cell), 0) for cell in cells]
            sizes = np.array([len(part) for part in parts])
            index = np.stack([sizes.cumsum() - sizes, sizes], 1).astype("<u8")
            put("sharded/c/{}/{}/{}".format(*shard), b"".join(parts) + index.tobytes())
        self._put_changing(put, 0)

    def replace(self, put: Put) -> None:
        """Store the next version of everything that changes."""
        self._version.value += 1
        self._put_changing(put, self._version.value)
        self._replaced_at[self._version.value] = time.monotonic()

    def stream_of_file(self, root: Path, random: Random) -> int:
        number = random.randrange(self.large_files)
        start = random.choice([0, random.randrange(self.large_bytes)])
        stop = min(self.large_bytes, start + random.randrange(6 * MIB))
        step = random.choice([50_001, 128 << 10, MIB])
        with _uncached(root / f"large/{number}") as file:
            for offset in range(start, stop, step):
                size = min(step, self.large_bytes - offset)
                expect(_pread(file, step, offset), content(LARGE + number, size, 0, offset))
        return stop - start

    def scattered_reads(self, root: Path, random: Random) -> int:
        number = random.randrange(self.large_files)
        with _uncached(root / f"large/{number}") as file:
            for _ in range(4):
                offset = random.randrange(self.large_bytes - 5000)
                expect(_pread(file, 5000, offset), content(LARGE + number, 5000, 0, offset))
        return 4 * 5000

    def mapped_file(self, root: Path, random: Random) -> int:
        number, offset = random.randrange(self.large_files), random.randrange(self.large_bytes // 2)
        with (
            _uncached(root / f"large/{number}") as file,
            mmap.mmap(file, 0, prot=mmap.PROT_READ) as mapped,
            memoryview(mapped) as view,
            view[offset : offset + 30_000] as part,
        ):
            # The kernel does the copying, so a failed page is EFAULT, and not the end of us.
            reader, writer = os.pipe()
            with open(reader, "rb", 0) as source, open(writer, "wb", 0) as sink:
                done = 0
                while done < len(part):
                    done += sink.write(part[done:])
                expect(source.read(done), content(LARGE + number, 30_000, 0, offset))
        return 30_000

    def small_file(self, root: Path, random: Random) -> int:
        number = random.randrange(SMALL_FILES)
        expect(found := _read(root / f"small/{number}"), self._small(number))
        return len(found)

    def listing(self, root: Path, random: Random) -> int:
        with os.scandir(root / "small") as entries:
            names = sorted(int(entry.name) for entry in entries)
        if names != list(range(SMALL_FILES)):
            raise Wrong(f"{len(names)} names are listed, not {SMALL_FILES}")
        return 0

    def patch(self, root: Path, random: Random) -> int:
        name = random.choice(["chunked", "sharded"])
        found, at = self._read_box(root, name, random)
        expect(found.tobytes(), pattern.words(ARRAY + ARRAYS.index(name), 0, at).tobytes())
        return found.nbytes

    def stream_of_array(self, root: Path, random: Random) -> int:
        name = random.choice(["chunked", "sharded"])
        depth, *plane = self._shape(name)
        first, plane_bytes = random.randrange(depth), plane[0] * plane[1] * WORD
        size = min(depth - first, 12) * plane_bytes
        with _uncached(root / f"{name}@/data.raw") as file:
            offsets = range(first * plane_bytes, first * plane_bytes + size, plane_bytes)
            found = b"".join(_pread(file, plane_bytes, offset) for offset in offsets)
        expect(found, content(ARRAY + ARRAYS.index(name), size, 0, offsets.start))
        return size

    def tensor(self, root: Path, random: Random) -> int:
        number, size = random.randrange(TENSORS), self.tensor_bytes
        found = _read(root / f"model.safetensors@/t{number}/data.raw")
        expect(found, content(TENSOR, size, 0, number * size))
        return size

    def record(self, root: Path, random: Random) -> int:
        number = random.randrange(RECORDS)
        found = _read(root / f"records.bag@/records/{number}/value.bin")
        expect(found, self._record(number))
        return len(found)

    def stream_of_records(self, root: Path, random: Random) -> int:
        seed = random.randrange(1 << 30)
        data = _read(root / f"records.bag@/shuffle={seed}/slice=:10/stream.tar")
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            found = b"".join(data[each.offset_data :][: each.size] for each in tar)
        order = np.random.default_rng([seed, 0]).permutation(RECORDS)[:10].tolist()
        expect(found, b"".join(map(self._record, order)))
        return len(data)

    def changing_file(self, root: Path, random: Random) -> int:
        number = random.randrange(CHANGING_FILES)
        oldest = self._oldest_allowed()
        with _may_be_replaced():
            data = _read(root / f"changing-{number}")
        version = pattern.version_of(data, CHANGING + number)
        self._check_version(version, oldest)
        expect(data, self._changing(number, version))
        return len(data)

    def changing_array(self, root: Path, random: Random) -> int:
        oldest = self._oldest_allowed()
        with _may_be_replaced():
            found, at = self._read_box(root, "changing", random)
        versions = pattern.versions_in(found, ARRAY + ARRAYS.index("changing"), at)
        indices = np.unravel_index(at.astype(np.int64), self._shape("changing"))
        along = [index // size for index, size in zip(indices, self.chunks, strict=True)]
        cells = np.ravel_multi_index(along, (2, 2, 2))
        for cell in np.unique(cells):
            seen = np.unique(versions[cells == cell]).tolist()
            if len(seen) > 1:
                raise Wrong(f"one chunk mixes the versions {seen}")
            self._check_version(seen[0], oldest)
        return found.nbytes

    def _read_box(self, root: Path, name: str, random: Random) -> tuple[Words, Words]:
        """Some of an array, and the places that it should be from."""
        starts = [random.randrange(size) for size in self._shape(name)]
        box = [
            range(start, min(size, start + random.randint(1, 40)), random.choice([1, 1, 2]))
            for start, size in zip(starts, self._shape(name), strict=True)
        ]
        order = random.sample(range(3), 3)
        view = "slice=" + ",".join(f"{axis.start}:{axis.stop}:{axis.step}" for axis in box)
        view += "/transpose={},{},{}".format(*order)
        found = np.load(io.BytesIO(_read(root / f"{name}@/{view}/data.npy")))
        return found, self._places(name, box).transpose(order)

    def _oldest_allowed(self) -> int:
        version: int = self._version.value
        due = time.monotonic() - TTL - LATE_SECONDS
        while version and not 0 < self._replaced_at[version] < due:
            version -= 1
        return version

    def _check_version(self, version: int, oldest: int) -> None:
        if not oldest <= version <= self._version.value:
            raise Wrong(f"version {version}, though {oldest} was stored more than the TTL before")

    def _put_changing(self, put: Put, version: int) -> None:
        for number in range(CHANGING_FILES):
            put(f"changing-{number}", self._changing(number, version))
        for cell in np.ndindex(2, 2, 2):
            put("changing/c/{}/{}/{}".format(*cell), self._chunk("changing", cell, version))

    def _shape(self, name: str) -> list[int]:
        grid = (2, 2, 2) if name == "changing" else self.grid
        return [count * size for count, size in zip(grid, self.chunks, strict=True)]

    def _places(self, name: str, box: list[range]) -> Words:
        return np.ravel_multi_index(np.ix_(*box), self._shape(name)).astype(np.uint64)

    def _chunk(self, name: str, cell: tuple[int, ...], version: int) -> bytes:
        box = [range(at * n, (at + 1) * n) for at, n in zip(cell, self.chunks, strict=True)]
        values = pattern.words(ARRAY + ARRAYS.index(name), version, self._places(name, box))
        return bytes(Zstd(1).encode(values))

    def _changing(self, number: int, version: int) -> bytes:
        """The larger ones take several requests. Every other version keeps the size."""
        return content(CHANGING + number, 1000 + number * 700_000 + version // 2 % 5, version)

    def _small(self, number: int) -> bytes:
        return content(SMALL + number, number * 101)

    def _record(self, number: int) -> bytes:
        return content(RECORD + number, 2000 + number * 53)


@contextmanager
def _uncached(path: Path) -> Iterator[int]:
    """A descriptor whose reads reach the mount, and not only the kernel's cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        yield descriptor
    finally:
        os.close(descriptor)


def _pread(file: int, size: int, offset: int) -> bytes:
    """The kernel gives the pages before a failed one, and the error at the next call."""
    data = b""
    while len(data) < size and (more := os.pread(file, size - len(data), offset + len(data))):
        data += more
    return data


def _read(path: Path) -> bytes:
    with _uncached(path) as file:
        return b"".join(iter(lambda: os.read(file, 256 << 10), b""))


@contextmanager
def _may_be_replaced() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise Replaced from error
        raise
