"""A scale with one object for each chunk, named by its bounds.

`info` does not mention that cloud-volume compresses chunks under a suffix on a disk, nor that
neuroglancer-scripts makes a folder for each of x and y. Missing a chunk would read as zeros, so one
is absent only once every name that a listing does not rule out has been tried.
"""

import math
import re
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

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
_BOUNDS = re.compile(r"-?[0-9]+--?[0-9]+")


class Survey(NamedTuple):
    """What a listing of the scale's folder showed."""

    suffixes: list[str]
    """Of the chunks that lie directly in it, with "" for none."""
    is_nested: bool
    is_complete: bool


class UnshardedScale(Scale):
    _glanced: Survey | None = None
    _listed: Survey | None = None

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
        async def attempt(
            batch: Batch, keys: KeyPattern, fallbacks: list[Fallback]
        ) -> Batch | None:
            changed = batch._replace(locations=keys, fallbacks=fallbacks)
            return await Scale.run(self, changed, out, context, visit)

        fill = batch.fill
        if self._glanced is None:  # The folder is listed only once a chunk seems to be absent.
            if not (absent := await attempt(batch._replace(fill=None), self.keys, [_USUAL])):
                return None
            batch = absent
        *earlier, last = _namings(self.keys, await self._glance())
        for naming in earlier:
            if not (absent := await attempt(batch._replace(fill=None), *naming)):
                return None
            batch = absent
        return await attempt(batch._replace(fill=fill), *last)

    def forget_chunk_names(self) -> None:
        self._glanced = self._listed = None

    async def survey(self) -> Survey:
        """For a writer, which must not miss a chunk that it is to change.

        Listing a whole bucket is slow, so that is spared where its first names are all plain.
        """
        first = await self._glance()
        if first.is_complete or (self.folder.is_remote and not any(first.suffixes)):
            return first
        if self._listed is None:
            self._listed = await self.engine.flights.share(("listing", self), self._list)
        return self._listed

    async def _glance(self) -> Survey:
        if self._glanced is None:
            load = partial(self._list, _SURVEYED_NAMES)
            self._glanced = await self.engine.flights.share(("glance", self), load)
        return self._glanced

    async def _list(self, most: float = math.inf) -> Survey:
        seen, count, is_nested, is_complete = set(), 0, False, False
        with suppress(Denied):
            # A cached listing may be from a time when the folder was away.
            async with aclosing(self.folder.fresh().entries()) as entries:
                while count < most and (entry := await anext(entries, None)):
                    count += 1
                    is_nested |= bool(_BOUNDS.fullmatch(entry.name))
                    if "_" in entry.name:
                        seen.add(entry.name.partition(".")[2])
            is_complete = count < most
        return Survey([each for each in ("", *SUFFIXES) if each in seen], is_nested, is_complete)


def _namings(keys: KeyPattern, survey: Survey) -> list[tuple[KeyPattern, list[Fallback]]]:
    """The names under which a chunk may be stored, the likeliest first."""
    possible = [*survey.suffixes, *(() if survey.is_complete else SUFFIXES)]
    fallbacks = [_USUAL, *(Fallback(f".{each}", SUFFIXES[each]) for each in possible if each)]
    flat, nested = (keys, list(dict.fromkeys(fallbacks))), (keys._replace(separator="/"), [_USUAL])
    if survey.is_nested:
        return [nested, flat]
    return [flat] if survey.suffixes or survey.is_complete else [flat, nested]
