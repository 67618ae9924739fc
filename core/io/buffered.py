"""Reading the many small values of a dataset's file in few requests."""

from collections.abc import Sequence
from functools import partial

from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import EXACT, ONCE, FetchHint
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext

_PAGE = 32 * KiB  # A page of 4,096 index entries takes no longer to fetch than one.
_PART = 4 * MiB
_LOCAL_READS = 32  # This many spans of a local file are read in one call on one thread.


class BufferedSource(File):
    """Widens ranges to whole blocks where their neighbours are likely to be wanted."""

    def __init__(self, folder: Folder, name: str, file: File, *, paged: bool = False) -> None:
        """`file` is `name` in `folder`. A `paged` one, such as an index, is read in pages."""
        self.id = file.id
        self.name = file.name
        self.size = file.size
        self.file = file
        self._folder = folder
        self._key = name
        self._paged = paged

    @classmethod
    async def of(cls, folder: Folder, name: str) -> "BufferedSource | None":
        file = await folder.file(name)
        return cls(folder, name, file) if file else None

    def paged(self) -> "BufferedSource":
        return BufferedSource(self._folder, self._key, self.file, paged=True)

    async def read(self, offset: int, size: int) -> Bytes:
        return await self.file.read(offset, size)

    def section(self, start: int, stop: int) -> File:
        return self.file.section(start, stop)

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        try:
            return await self._read(ranges, context, hint.bulk)
        except Changed:
            self._folder.forget(self._key)  # So that opening the dataset again finds the new one.
            raise

    async def _read(self, spans: Sequence[range], context: ReadContext, bulk: bool) -> list[Bytes]:
        is_direct = not (self._folder.is_remote or self._paged) and len(spans) > 1
        if is_direct and max(map(len, spans)) <= _PART:  # The kernel caches a local file.
            runs = [spans[at : at + _LOCAL_READS] for at in range(0, len(spans), _LOCAL_READS)]
            read = partial(self.file.read_ranges, context=context, hint=ONCE)
            return [data for run in await gather(read, runs) for data in run]
        covers = [self._cover(span, bulk) for span in spans]
        parts = list(dict.fromkeys(part for cover in covers for part in cover))
        if missing := [len(part) for part in parts if not self.file.is_cached(part)]:
            # Joining neighbours wastes at most a quarter again of what is wanted.
            async with self._folder.engine.reserve_fetch(sum(missing), context):
                fetched = await self.file.read_ranges(
                    parts, context, FetchHint(gap=min(missing) // 4)
                )
        else:
            fetched = await self.file.read_ranges(parts, context)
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
            if bulk or all(map(self.file.is_cached, parts)):
                return parts
        return [span]

    def _blocks(self, span: range, size: int) -> list[range]:
        first = span.start - span.start % size
        if span.stop <= first + size:
            return [range(first, min(first + size, self.size))]
        return [range(at, min(at + size, self.size)) for at in range(first, span.stop, size)]
