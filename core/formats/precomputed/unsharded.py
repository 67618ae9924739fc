"""A scale with one object for each chunk, named by its bounds.

`info` does not mention that cloud-volume compresses chunks under a suffix on a disk, nor that
neuroglancer-scripts makes a folder for each of x and y.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.formats.precomputed.chunks import Scale
from arrayfs.core.io.plan import Batch, KeyPattern, Locations, Packing
from arrayfs.core.model.chunk_names import ChunkNames, Naming
from arrayfs.core.native import Delivery
from arrayfs.core.runtime.context import ReadContext

SUFFIXES = {"gz": "gzip", "br": "brotli", "zstd": "zstd", "xz": "lzma", "bz2": "bz2"}


class UnshardedScale(Scale):
    @cached_property
    def names(self) -> ChunkNames:
        bounds = tuple((axis.origin, axis.grid.size) for axis in self.axes[:3])
        flat, nested = KeyPattern("_", bounds=bounds), KeyPattern("/", bounds=bounds)
        suffixes = [Packing(f".{suffix}", name) for suffix, name in SUFFIXES.items()]
        namings = [Naming(flat, each, is_common=True) for each in (None, *suffixes)]
        namings += [Naming(nested), Naming(nested, suffixes[0])]
        return ChunkNames(self.folder, self.extent((0, 0, 0, 0)), namings)

    async def locate(self, cells: NDArray[np.int64], context: ReadContext) -> Locations:
        return self.names.declared.pattern

    async def run(
        self, batch: Batch, out: NDArray[Any], context: ReadContext, delivery: Delivery | None
    ) -> Batch | None:
        run = partial(super().run, out=out, context=context, delivery=delivery)
        return await self.names.run(batch, run, context)
