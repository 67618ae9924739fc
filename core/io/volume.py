"""Where values lie, and which ranges are fetched to get them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.object_file import ObjectFile
from arrayfs.core.runtime.buffers import Bytes

_PAGE = 32 * KiB  # It arrives as soon as a single entry would, and holds 4,096 of them.
_PART = 4 * MiB
_LOCAL_READS = 32  # In a row on one thread.


class Volume(ABC):
    """One version of a run of bytes, read by known ranges. What is read stays in the cache."""

    name: str
    size: int
    file: File | None = None
    """The same bytes with reading ahead, for a value too large to hold."""

    @abstractmethod
    async def read(self, spans: Sequence[range], *, bulk: bool = False) -> list[Bytes]:
        """Spans within `size`. `bulk` says that most of what lies around them will be wanted."""


class ObjectVolume(Volume):
    file: ObjectFile

    def __init__(self, folder: Folder, name: str, file: File, *, paged: bool = False) -> None:
        """`file` is `name` in `folder`. A `paged` one has many small things, as an index does."""
        assert isinstance(file, ObjectFile)
        self.name = file.name
        self.size = file.size
        self.file = file
        self._folder = folder
        self._key = name
        self._paged = paged

    @classmethod
    async def open(cls, folder: Folder, name: str) -> "ObjectVolume | None":
        file = await folder.file(name)
        return cls(folder, name, file) if file else None

    def paged(self) -> "ObjectVolume":
        return ObjectVolume(self._folder, self._key, self.file, paged=True)

    async def read(self, spans: Sequence[range], *, bulk: bool = False) -> list[Bytes]:
        try:
            return await self._read(spans, bulk)
        except Changed:
            self._folder.forget(self._key)  # So that opening the dataset again finds the new one.
            raise

    async def _read(self, spans: Sequence[range], bulk: bool) -> list[Bytes]:
        is_direct = not (self._folder.is_remote or self._paged) and len(spans) > 1
        if is_direct and max(map(len, spans)) <= _PART:
            runs = [spans[at : at + _LOCAL_READS] for at in range(0, len(spans), _LOCAL_READS)]
            return [data for run in await gather(self.file.read_local, runs) for data in run]
        covers = [self._cover(span, bulk) for span in spans]
        parts = list(dict.fromkeys(part for cover in covers for part in cover))
        missing = [len(part) for part in parts if not self._is_cached(part)]
        # Joining neighbours wastes at most a quarter again of what is wanted.
        gap = min(missing, default=0) // 4
        if missing:
            async with self._folder.engine.reserve_fetch(sum(missing)):
                fetched = await self._folder.read_parts(self._key, parts, self.file.info, gap)
        else:
            fetched = await self._folder.read_parts(self._key, parts, self.file.info, gap)
        found = {part: memoryview(data) for part, data in zip(parts, fetched, strict=True)}
        results: list[Bytes] = []
        for span, cover in zip(spans, covers, strict=True):
            if len(cover) == 1:
                start = cover[0].start
                results.append(found[cover[0]][span.start - start : span.stop - start])
                continue
            pieces = [
                found[part][max(0, span.start - part.start) : span.stop - part.start]
                for part in cover
            ]
            results.append(b"".join(pieces))
        return results

    def _cover(self, span: range, bulk: bool) -> list[range]:
        """The ranges to fetch, or to find in the cache, for `span`."""
        if not span:
            return []
        if self._paged and len(span) <= _PAGE:
            return self._blocks(span, _PAGE)
        if len(span) > _PART:
            return [span[at : at + _PART] for at in range(0, len(span), _PART)]
        if self._folder.is_remote:
            parts = self._blocks(span, _PART)
            if bulk or all(map(self._is_cached, parts)):
                return parts
        return [span]

    def _blocks(self, span: range, size: int) -> list[range]:
        first = span.start - span.start % size
        if span.stop <= first + size:
            return [range(first, min(first + size, self.size))]
        return [range(at, min(at + size, self.size)) for at in range(first, span.stop, size)]

    def _is_cached(self, part: range) -> bool:
        return self._folder.is_cached(self._key, part, self.file.info)
