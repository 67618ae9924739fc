"""An OCDBT database as a folder, so that the zarr reader needs to know nothing of it."""

from collections.abc import AsyncGenerator, Mapping, Sequence

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import KiB, MiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.formats.orbax.ocdbt import Reference, Value, read_range
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.objects import merge_ranges
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.stores.backend import WHOLE, ObjectInfo, Span
from arrayfs.core.stores.store import Fetched

_RANGE_BYTES = 8 * MiB  # A chunk is often a whole tensor, and one reply is slow.
_CONCURRENT_RANGES = 32


class OcdbtFolder(Folder):
    """One version of the database, so nothing in it ever changes."""

    def __init__(self, base: Folder, values: Mapping[str, Value], prefix: str = "") -> None:
        self.engine = base.engine
        self._base = base
        self._values = values
        self._prefix = prefix

    def locate(self, name: str = "") -> str:
        return f"{self._base.locate()}/{self._prefix}{name}".rstrip("/")

    def child(self, name: str) -> "OcdbtFolder":
        return OcdbtFolder(self._base, self._values, f"{self._prefix}{name}/")

    async def entries(self) -> AsyncGenerator[Entry]:
        found: dict[str, ObjectInfo | None] = {}
        for key, value in self._values.items():
            if key.startswith(self._prefix):
                name, slash, _ = key[len(self._prefix) :].partition("/")
                found[name] = None if slash else found.get(name, _info(value))
        for name in sorted(found):
            yield Entry(name, found[name], 0)

    async def has(self, name: str) -> bool:
        return self._prefix + name in self._values

    async def file(self, name: str) -> File | None:
        value = self._values.get(self._prefix + name)
        if not isinstance(value, Reference):
            return None if value is None else BytesFile(self.locate(name), value)
        file = await self._base.file(value.path)
        if file is None or file.size < value.start + value.size:
            raise Damaged(f"{self._base.locate(value.path)}: it is missing or truncated")
        return file.section(value.start, value.start + value.size)

    async def read(self, name: str, span: Span = WHOLE, *, limit: int) -> Fetched | None:
        value = self._values.get(self._prefix + name)
        if value is None:
            return None
        info = _info(value)
        part = span.within(info.size)
        if len(part) > limit:
            raise TooLarge(
                f"{self.locate(name)}: its size, {human_size(len(part))}, is over the limit of "
                f"{human_size(limit)}"
            )
        return Fetched(await self._read(value, part), info)

    async def read_parts(
        self, name: str, parts: Sequence[range], pinned: ObjectInfo, gap: int = KiB
    ) -> list[Bytes]:
        value, found = self._values[self._prefix + name], {}

        async def fetch(run: list[int]) -> None:
            start, stop = parts[run[0]].start, max(parts[index].stop for index in run)
            data = memoryview(await self._read(value, range(start, stop)))
            for index in run:
                found[index] = data[parts[index].start - start : parts[index].stop - start]

        await for_each(fetch, merge_ranges(parts, gap), _CONCURRENT_RANGES)
        return [found[index] for index in range(len(parts))]

    async def _read(self, value: Value, part: range) -> Bytes:
        if not isinstance(value, Reference):
            return memoryview(value)[part.start : part.stop]

        async def read(offset: int) -> Bytes:
            size = min(_RANGE_BYTES, len(part) - offset)
            where = Reference(value.path, value.start + part.start + offset, size)
            return await read_range(self._base, where)

        if len(part) <= _RANGE_BYTES:
            return await read(0) if part else b""
        buffer = allocate(len(part)).data

        async def fill(offset: int) -> None:
            buffer[offset : offset + _RANGE_BYTES] = await read(offset)

        await for_each(fill, range(0, len(part), _RANGE_BYTES), _CONCURRENT_RANGES)
        return buffer


def _info(value: Value) -> ObjectInfo:
    return ObjectInfo(value.size if isinstance(value, Reference) else len(value), "ocdbt", 0)
