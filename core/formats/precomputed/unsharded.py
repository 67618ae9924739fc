"""A scale with one object for each chunk, named by its bounds.

On a disk, cloud-volume compresses chunks under a suffix that `info` does not mention. Missing one
would read as zeros, so a chunk is absent only once its other names have been tried.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial

from arrayfs.core.base.errors import Denied, naming
from arrayfs.core.codecs import compression
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.model.chunked import Cell, Location
from arrayfs.core.stores.store import Fetched

_USUAL_SUFFIX = "gz"
SUFFIXES = {
    _USUAL_SUFFIX: compression.gunzip,
    "br": compression.unbrotli,
    "zstd": compression.unzstd,
    "xz": compression.unlzma,
    "bz2": compression.unbz2,
}
_SURVEYED_NAMES = 500  # Within one page of a listing.


def _spellings(name: str) -> list[str]:
    return [name, *(f"{name}.{suffix}" for suffix in SUFFIXES)]


class UnshardedScale(Scale):
    async def locate(self, cells: Sequence[Cell]) -> Sequence[Location | None]:
        return [Location(self.name_of(cell)) for cell in cells]

    def name_of(self, cell: Cell) -> str:
        bounds = []
        for axis, index, extent in zip(self.axes[:3], cell, self.extent(cell), strict=False):
            start = axis.origin + axis.grid.start(index)
            bounds.append(f"{start}-{start + extent}")
        return "_".join(bounds)

    async def fetch(self, name: str) -> Fetched | None:
        if fetched := await super().fetch(name) or await self._unpack(name, _USUAL_SUFFIX):
            return fetched
        for suffix in await self.suffixes():
            if suffix not in ("", _USUAL_SUFFIX) and (fetched := await self._unpack(name, suffix)):
                return fetched
        return None

    async def suffixes(self) -> list[str]:
        """Those in use; an empty one for none. Trying all would cost six requests a chunk."""
        return await self.engine.cached(("suffixes", self._token), self._survey, len)

    def forget(self, name: str) -> None:
        for stored in _spellings(name):
            self.folder.forget(stored)

    def trusted_since(self, name: str) -> float:
        if self.engine.last_write == -math.inf:
            return super().trusted_since(name)
        return max(map(self.folder.trusted_since, _spellings(name)))

    async def _unpack(self, name: str, suffix: str) -> Fetched | None:
        name = f"{name}.{suffix}"
        fetched = await super().fetch(name)
        # An upload may have labelled a `.gz` file with its encoding, which is undone by now.
        if fetched is None or (fetched.info.unpacked and suffix == _USUAL_SUFFIX):
            return fetched
        unpack = partial(SUFFIXES[suffix], fetched.data, self.stored_limit)
        with naming(self.folder.locate(name)):
            data = await self.engine.compute(unpack, self.chunk_bytes)
        return dataclasses.replace(fetched, data=data)

    async def _survey(self) -> list[str]:
        seen: list[str] = []
        with suppress(Denied):
            async with aclosing(self.folder.entries()) as entries:
                while len(seen) < _SURVEYED_NAMES and (entry := await anext(entries, None)):
                    seen.append(entry.name.partition(".")[2] if "_" in entry.name else "?")
        return [suffix for suffix in ("", *SUFFIXES) if suffix in seen]
