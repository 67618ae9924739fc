"""Zstd chunks too large to hold. Orbax makes one chunk of a whole unsharded array.

Such a chunk is decoded as a stream, a block at a time, so a sequential reader fetches it once
within any budget. A read of an earlier block that has left the cache starts again.
"""

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.incremental import ZstdDecompressor
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.io.plan import KeyPattern, Location, LocationTable
from arrayfs.core.io.seekable import DecompressedFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.sliced import SlicedArray
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.numeric.blocks import cell_region, cells_in
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import shape_of, whole
from arrayfs.core.runtime.context import FOREGROUND


def has_long_chunks(array: ZarrArray) -> bool:
    layout = array.codecs[0].layout_under("zstd")
    return (
        array.chunk_bytes > array.engine.budget // 8
        and 0 < array.cost(whole(array.shape)).chunks <= limits.TENSOR_SLICES
        and layout is not None
        and layout == Layout.dense(layout.shape, layout.dtype, range(len(layout.shape)))
    )


async def stream_chunks(array: ZarrArray) -> Array:
    """The same array, given that it `has_long_chunks`. With a chunk absent, it is left as it is."""
    layout, engine, pieces = array.codecs[0].layout_under("zstd"), array.engine, []
    assert layout is not None
    cells = list(cells_in(whole(array.shape), array.grids))
    found = await array.locate(np.array(cells, np.int64), FOREGROUND)
    if isinstance(found, KeyPattern):
        found = LocationTable.of([Location(found.key(cell)) for cell in cells])
    places = list(filter(None, map(found.location, range(len(cells)))))
    if len(places) < len(cells):
        return array
    files = await gather(array.folder.file, [place.key for place in places])
    for cell, place, stored in zip(cells, places, files, strict=True):
        if stored is None:
            return array
        if place.part is not None:
            stored = stored.section(place.part.start, place.part.stop)
        file = DecompressedFile(
            engine, array.folder.locate(place.key), stored, ZstdDecompressor, layout.size
        )
        box = cell_region(array.shape, array.grids, cell)
        within = Layout(shape_of(box), layout.dtype, layout.strides)
        pieces.append((box, StridedArray(engine, array.name, array.format, file, within)))
    return SlicedArray(array.shape, pieces)
