"""A scale with one object for each chunk, named by its bounds.

On a disk, cloud-volume compresses chunks under a suffix that `info` does not mention. Missing one
would read as zeros, so a chunk is absent only once its other names have been tried.
"""

from contextlib import aclosing, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Denied
from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.io.executor import Visitor
from arrayfs.core.io.plan import Batch, Fallback, KeyPattern, Locations
from arrayfs.core.runtime.context import ReadContext

SUFFIXES = {"gz": "gzip", "br": "brotli", "zstd": "zstd", "xz": "lzma", "bz2": "bz2"}
_USUAL = Fallback(".gz", "gzip")
_SURVEYED_NAMES = 500  # Within one page of a listing.


class UnshardedScale(Scale):
    _suffixes: list[str] | None = None

    @cached_property
    def keys(self) -> KeyPattern:
        return KeyPattern(
            "_", bounds=tuple((axis.origin, axis.grid.size) for axis in self.axes[:3])
        )

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        return self.keys

    async def run(
        self, batch: Batch, out: NDArray[Any], context: ReadContext, visit: Visitor | None
    ) -> Batch | None:
        if self._suffixes is None:  # The folder is listed only once a chunk seems to be absent.
            absent = await super().run(
                batch._replace(fill=None, fallbacks=[_USUAL]), out, context, visit
            )
            if absent is None:
                return None
            batch = absent._replace(fill=batch.fill)
        found = [Fallback(f".{each}", SUFFIXES[each]) for each in await self.suffixes() if each]
        fallbacks = list(dict.fromkeys([_USUAL, *found]))
        return await super().run(batch._replace(fallbacks=fallbacks), out, context, visit)

    async def suffixes(self) -> list[str]:
        """The suffixes in use, with "" for none. Trying all would cost six requests a chunk."""
        if self._suffixes is None:
            self._suffixes = await self.engine.flights.share(("suffixes", self), self._survey)
        return self._suffixes

    async def _survey(self) -> list[str]:
        seen: list[str] = []
        with suppress(Denied):
            async with aclosing(self.folder.entries()) as entries:
                while len(seen) < _SURVEYED_NAMES and (entry := await anext(entries, None)):
                    seen.append(entry.name.partition(".")[2] if "_" in entry.name else "?")
        return [suffix for suffix in ("", *SUFFIXES) if suffix in seen]
