"""An OCDBT database as a folder, so that the zarr reader needs to know nothing of it."""

from collections.abc import AsyncGenerator, Sequence

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.formats.orbax.ocdbt import Database, Reference, Value, read_range
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import EXACT, ByteSource, FetchHint
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import ObjectInfo

_MERGED_BYTES = 4 * MiB
_RANGE_BYTES = 8 * MiB  # A chunk is often a whole tensor, and one reply is slow.
_CONCURRENT_RANGES = 32


class OcdbtFolder(Folder):
    """One version of the database, so nothing in it ever changes."""

    def __init__(self, base: Folder, database: Database, prefix: str = "") -> None:
        self.engine = base.engine
        self._base = base
        self._database = database
        self.id = database.id.derived(prefix)
        self._prefix = prefix

    def locate(self, name: str = "") -> str:
        return f"{self._base.locate()}/{self._prefix}{name}".rstrip("/")

    def child(self, name: str) -> "OcdbtFolder":
        return OcdbtFolder(self._base, self._database, f"{self._prefix}{name}/")

    async def entries(self) -> AsyncGenerator[Entry]:
        found: dict[str, ObjectInfo | None] = {}
        for key, value in self._database.values.items():
            if key.startswith(self._prefix):
                name, slash, _ = key[len(self._prefix) :].partition("/")
                found[name] = None if slash else found.get(name, _info(value))
        for name in sorted(found):
            yield Entry(name, found[name], 0)

    async def has(self, name: str) -> bool:
        return self._prefix + name in self._database.values

    async def file(self, name: str) -> File | None:
        if (value := self._database.values.get(self._prefix + name)) is None:
            return None
        if not isinstance(value, Reference):
            return BytesFile(self.locate(name), value, self.id.derived(name))
        file = await self._base.file(value.path)
        if file is None or file.size < value.start + value.size:
            raise Damaged(f"{self._base.locate(value.path)}: it is missing or truncated")
        return file.section(value.start, value.start + value.size)

    async def source(self, name: str) -> ByteSource | None:
        """Unlike `file`, it makes no request of its own."""
        value = self._database.values.get(self._prefix + name)
        return _Ranges(self._base, value) if isinstance(value, Reference) else await self.file(name)


class _Ranges(ByteSource):
    """A value that lies in a data file."""

    def __init__(self, base: Folder, value: Reference) -> None:
        self.name = base.locate(value.path)
        self.size = value.size
        self.id = base.id.derived(ascii(tuple(value)))
        self._base, self._value = base, value

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        found = {}

        async def fetch(run: list[int]) -> None:
            start, stop = ranges[run[0]].start, max(ranges[index].stop for index in run)
            data = memoryview(await self._read(range(start, stop), context))
            for index in run:
                found[index] = data[ranges[index].start - start : ranges[index].stop - start]

        await for_each(fetch, _merge_ranges(ranges, hint.gap), _CONCURRENT_RANGES)
        return [found[index] for index in range(len(ranges))]

    async def _read(self, part: range, context: ReadContext) -> Bytes:
        async def read(offset: int) -> Bytes:
            size = min(_RANGE_BYTES, len(part) - offset)
            where = Reference(self._value.path, self._value.start + part.start + offset, size)
            return await read_range(self._base, where, context)

        if len(part) <= _RANGE_BYTES:
            return await read(0) if part else b""
        buffer = allocate(len(part)).data

        async def fill(offset: int) -> None:
            buffer[offset : offset + _RANGE_BYTES] = await read(offset)

        await for_each(fill, range(0, len(part), _RANGE_BYTES), _CONCURRENT_RANGES)
        return buffer


def _info(value: Value) -> ObjectInfo:
    return ObjectInfo(value.size if isinstance(value, Reference) else len(value), "ocdbt", 0)


def _merge_ranges(ranges: Sequence[range], gap: int) -> list[list[int]]:
    """Group the positions of `ranges` into runs that are each worth one request."""
    runs: list[list[int]] = []
    start = stop = 0
    for index in sorted(range(len(ranges)), key=lambda index: ranges[index].start):
        part = ranges[index]
        if runs and part.start <= stop + gap and part.stop - start <= _MERGED_BYTES:
            runs[-1].append(index)
            stop = max(stop, part.stop)
        else:
            runs.append([index])
            start, stop = part.start, part.stop
    return runs
