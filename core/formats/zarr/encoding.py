"""`data.zarr/`: an array as a zarr v3 store. `dataset.zarr/`: the same in a group, for xarray.

Chunks are uncompressed, so their size is known without making them.
"""

import dataclasses
import math
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.formats.zarr import v3
from arrayfs.core.formats.zarr.datatypes import dump_fill_value, dump_missing, dump_v3_dtype
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.model.array import Array, Cost, View, describe_unit
from arrayfs.core.model.content import Content, Item, Member
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import cell_region
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.cast import cast

_SMALLEST_BYTES = 256 * KiB  # Each chunk costs its reader a lookup and an open.
_LARGEST_BYTES = 16 * MiB
_CHEAP = Cost(64, 64 * MiB)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")
_VARIABLE = "data"
# These describe how the source is stored, and would mislead a reader of the view.
_OF_THE_SOURCE = {
    *("_ARRAY_DIMENSIONS", "coordinates", "multiscales", "ome"),
    *("_FillValue", "dimension_units"),  # Written anew, for the view.
    *("axes", "resolution", "pixelResolution", "downsamplingFactors"),
    *("dimensions", "blockSize", "dataType", "compression", "n5"),
}


class _Chunk(View):
    """One chunk at its full size, so with zeros past the array's edge."""

    def __init__(self, base: Array, shape: tuple[int, ...], cell: tuple[int, ...]) -> None:
        self._covered = cell_region(base.shape, list(map(Grid, shape)), cell)
        axes = [
            dataclasses.replace(a, size=n, grid=a.grid._replace(phase=a.grid.phase + part.start))
            for a, n, part in zip(base.axes, shape, self._covered, strict=True)
        ]
        super().__init__(base, axes, base.dtype)

    def cost(self, region: Region) -> Cost:
        part = regions.select(self._covered, region)
        return self.base.cost(part) if all(part) else Cost()

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        part = regions.select(self._covered, region)
        if regions.shape_of(part) != out.shape:
            await self.engine.compute(
                lambda: np.copyto(out, np.zeros((), out.dtype)), out.nbytes, context
            )
        if all(part):
            await self.base.read_with(
                part, out[regions.as_index(regions.whole(regions.shape_of(part)))], context
            )


class _Folder(Content):
    kind = None
    format = "zarr3"

    def __init__(self, name: str, items: Mapping[str, Item]) -> None:
        self.name = name
        self._items = items

    async def member(self, name: str) -> "Item | None":
        return self._items.get(name)

    async def members(self) -> AsyncGenerator[Member]:
        for name, item in self._items.items():
            yield Member(name, item if isinstance(item, File) else None)


class _Chunks(Content):
    """The chunks whose cell starts with `cell`, by their index on the next axis."""

    kind = None
    format = "zarr3"

    def __init__(self, array: Array, shape: tuple[int, ...], cell: tuple[int, ...]) -> None:
        self.name = array.name
        self._array, self._shape, self._cell = array, shape, cell
        self._count = -(-array.shape[len(cell)] // shape[len(cell)])

    async def member(self, name: str) -> "Item | None":
        if _NUMBER.fullmatch(name) and int(name) < self._count:
            return _chunks(self._array, self._shape, (*self._cell, int(name)))
        return None

    async def members(self) -> AsyncGenerator[Member]:
        for index in range(self._count):
            item = _chunks(self._array, self._shape, (*self._cell, index))
            yield Member(str(index), item if isinstance(item, File) else None)


def _chunks(array: Array, shape: tuple[int, ...], cell: tuple[int, ...]) -> Item:
    if len(cell) < len(shape):
        return _Chunks(array, shape, cell)
    return ArrayFile(_Chunk(array, shape, cell), read_whole=True)


def _chunk_shape(array: Array) -> tuple[int, ...]:
    """The source's chunk shape, halved if it is too large, or doubled while that stays cheap."""
    shape = [max(1, min(axis.grid.size, axis.size)) for axis in array.axes]
    if 0 in array.shape:
        return tuple(shape)
    width = array.dtype.itemsize
    while math.prod(shape) * width > max(width, _LARGEST_BYTES):
        first = next(number for number, extent in enumerate(shape) if extent > 1)
        shape[first] = -(-shape[first] // 2)
    while math.prod(shape) * width < _SMALLEST_BYTES:
        short = [n for n in reversed(range(len(shape))) if shape[n] < array.shape[n]]
        if not short:
            break
        # The last two axes grow first, so that a viewer's plane fetches no more planes.
        axis = min(short, key=lambda n: (n < len(shape) - 2, shape[n]))
        wider = [*shape[:axis], min(array.shape[axis], 2 * shape[axis]), *shape[axis + 1 :]]
        cost = array.cost(regions.whole(wider))
        if cost.chunks > _CHEAP.chunks or cost.decoded > _CHEAP.decoded:
            break
        shape = wider
    return tuple(shape)


def _attributes(array: Array) -> dict[str, Any]:
    kept = {key: value for key, value in array.attributes.items() if key not in _OF_THE_SOURCE}
    if isinstance(kept.get("units"), list):  # N5's, one for each of the source's axes.
        del kept["units"]
    if any(axis.spacing for axis in array.axes):
        kept["dimension_units"] = [a.spacing and describe_unit(a) for a in array.axes]
    if (missing := dump_missing(array)) is not None:
        kept["_FillValue"] = missing
    return kept


def _dimension_names(array: Array) -> list[str]:
    labels = [axis.label for axis in array.axes]
    names = [label or f"dim_{number}" for number, label in enumerate(labels)]
    return names if len(set(names)) == len(names) else [f"dim_{n}" for n in range(len(names))]


def _store(array: Array, *, named: bool) -> tuple[Content, dict[str, Any]]:
    array = cast(array, widened(array.dtype))
    shape = _chunk_shape(array)
    try:
        data_type = dump_v3_dtype(array.dtype)
    except BadRequest as error:
        raise BadRequest(f"{array.name}: {error}") from error
    fill = dump_fill_value(np.zeros((), array.dtype))
    metadata = v3.array_document(array.shape, data_type, shape, fill, [v3.LITTLE_ENDIAN])
    metadata["attributes"] = _attributes(array)
    if named or any(axis.label for axis in array.axes):
        metadata["dimension_names"] = _dimension_names(array)
    items: dict[str, Item] = {"zarr.json": BytesFile(array.name, dump_json(metadata))}
    return _Folder(array.name, items | {"c": _chunks(array, shape, ())}), metadata


async def encode_zarr(array: Array) -> Content:
    return _store(array, named=False)[0]


async def encode_dataset(array: Array) -> Content:
    store, metadata = _store(array, named=True)
    consolidated = {"kind": "inline", "must_understand": False, "metadata": {_VARIABLE: metadata}}
    group = {"zarr_format": 3, "node_type": "group", "consolidated_metadata": consolidated}
    items: dict[str, Item] = {"zarr.json": BytesFile(array.name, dump_json(group))}
    return _Folder(array.name, items | {_VARIABLE: store})
