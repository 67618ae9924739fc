"""Our own checkpoint, which many processes save at once. docs/saving.md gives the layout.

Each tensor is cut into the boxes that the processes held, and each box is a zarr v3 array. One
regular grid over a whole tensor would not do: for 1000 rows in three parts, its chunks would have
one row. The index says all that the boxes' own `zarr.json` do, so reading needs none of those.
"""

import functools
import math
import re
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.codecs.metadata import PARSED_GROWTH, expect, expect_shape
from arrayfs.core.formats.common.parsing import reserve_header
from arrayfs.core.formats.zarr import v3
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.datatypes import v3_dtype
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.model.sliced import SlicedArray, check_cover
from arrayfs.core.model.tensor import Tensor, check_count, check_shape, dtype_named
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext

FORMAT = "arrayfs-checkpoint"
VERSION = 1
MARKER = "arrayfs-checkpoint.json"
INDEX = "index.json"
FINISHED = "finished"
ROUND = re.compile(r"save-[0-9a-f]{32}")
"""The name of the folder of one try at saving."""

_BOX_BYTES = 400  # About what a box or a layout takes in memory.
_NUMERIC = re.compile(r"bool|(u?int|b?float|complex)\d+(_\w+)?")


def is_storable(dtype: str) -> bool:
    try:
        return bool(_NUMERIC.fullmatch(dtype)) and v3_dtype(dtype).name == dtype
    except Damaged:
        return False


def check_marker(marker: Mapping[str, Any]) -> None:
    if marker.get("format") != FORMAT:
        raise Damaged(f"its format is {brief(marker.get('format'))}, not {FORMAT}")
    if (version := expect(marker.get("version"), int, "version")) != VERSION:
        raise Damaged(f"it has version {version}, and this arrayfs knows {VERSION}; upgrade it")
    expect(marker.get("state"), str, "state")
    if not ROUND.fullmatch(expect(marker.get("folder"), str, "folder")):
        raise Damaged(f"{brief(marker['folder'])} is not the name of a save's folder")


def dump_box(box: Region) -> list[list[int]]:
    return [[axis.start, axis.stop] for axis in box]


def parse_box(value: object, rank: int) -> Region:
    bounds = expect(value, list, "a box")
    if len(bounds) != rank:
        raise Damaged(f"a box has {len(bounds)} axes where the tensor has {rank}")
    return tuple(range(*expect_shape(each, "a box's bounds", rank=2)) for each in bounds)


def box_folder(tensor: int, box: int) -> str:
    return f"{tensor}.{box}"


def box_chunks(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(1, min(pair)) for pair in zip(shape, chunks, strict=True))


def box_document(shape: Sequence[int], dtype: str, chunks: Sequence[int]) -> dict[str, Any]:
    """The `zarr.json` of a box."""
    fill = False if dtype == "bool" else [0, 0] if dtype.startswith("complex") else 0
    codecs = [v3.LITTLE_ENDIAN, {"name": "crc32c"}]
    return v3.array_document(shape, dtype, box_chunks(shape, chunks), fill, codecs, separator=".")


class _Box(Array):
    """Opened when it is read: a process wants one of what may be thousands."""

    def __init__(
        self, folder: Folder, shape: Sequence[int], dtype: str, chunks: Sequence[int]
    ) -> None:
        axes = list(map(Axis, shape, map(Grid, box_chunks(shape, chunks))))
        super().__init__(folder.engine, folder.locate(), FORMAT, axes, dtype_named(dtype), {})
        self._folder = folder

    @functools.cached_property
    def _stored(self) -> ZarrArray:
        document = box_document(self.shape, self.dtype.name, [grid.size for grid in self.grids])
        with naming(self.name):
            array = ZarrArray(self._folder, v3.parse_array(document))
        array.require_every_chunk()
        return array

    def cost(self, region: Region) -> Cost:
        return self._stored.cost(region)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        await self._stored.read_with(region, out, context)


class _Layout(NamedTuple):
    """What the index says of a tensor, besides its name. Most tensors share it with others."""

    dtype: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    partition: int


def _parse_entry(entry: object, partitions: Sequence[object]) -> tuple[str, _Layout]:
    fields = expect(entry, dict, "a tensor")
    name = expect(fields.get("name"), str, "a tensor's name")
    with naming(f"tensor {brief(name)}"):
        shape = check_shape(name, expect_shape(fields.get("shape"), "shape"))
        chunks = expect_shape(fields.get("chunks"), "chunks", least=1, rank=len(shape))
        if not is_storable(dtype := expect(fields.get("dtype"), str, "dtype")):
            raise Damaged(f"the dtype {brief(dtype)} is not one that arrayfs knows")
        if not 0 <= (at := expect(fields.get("partition"), int, "partition")) < len(partitions):
            raise Damaged(f"there is no partition {at}")
    return name, _Layout(dtype, shape, chunks, at)


def _tensor(
    folder: Folder, number: int, name: str, layout: _Layout, partitions: Sequence[object]
) -> Tensor:
    dtype, shape, chunks, at = layout

    async def open_tensor() -> Array:
        subject = f"{folder.locate()}, tensor {brief(name)}"
        with naming(subject):
            boxes = [parse_box(box, len(shape)) for box in expect(partitions[at], list, "boxes")]
            check_cover(shape, boxes)
        pieces = [
            (box, _Box(folder.child(box_folder(number, n)), regions.shape_of(box), dtype, chunks))
            for n, box in enumerate(boxes or [regions.whole(shape)])
        ]
        joined = SlicedArray(shape, pieces, chunks)
        joined.name = subject
        return joined

    slab = math.prod([*chunks[:1], *shape[1:]])
    return Tensor(name, dtype, shape, open_tensor, slab=max(1, slab))


async def open_partitioned(folder: Folder) -> Checkpoint | None:
    marker = await read_json(folder, MARKER) if await folder.has(MARKER) else None
    if marker is None:
        return None
    with naming(folder.locate(MARKER)):
        check_marker(marker)
    if marker["state"] != FINISHED:
        cause = "its processes are still saving it, or were killed"
        if error := marker.get("error"):
            cause = f"saving it failed: {brief(error, 500)}"
        raise Damaged(f"{folder.locate()}: this checkpoint is unfinished; {cause}")
    load = functools.partial(_read_manifest, folder.child(marker["folder"]))
    return await Checkpoint(folder.engine, folder.locate(), FORMAT, load).checked()


async def _read_manifest(saved: Folder) -> Manifest:
    file = await saved.file(INDEX)
    async with reserve_header(saved.engine, size := PARSED_GROWTH * (file.size if file else 0)):
        index = await read_json(saved, INDEX)
        with naming(saved.locate(INDEX)):
            if index is None:
                raise Damaged("it is missing")
            return await saved.engine.compute(functools.partial(_manifest, saved, index), size)


def _manifest(saved: Folder, index: Mapping[str, Any]) -> Manifest:
    entries = expect(index.get("tensors"), list, "tensors")
    check_count(len(entries))
    partitions = expect(index.get("partitions"), list, "partitions")
    names, layout_of, numbers = [], array("i"), dict[_Layout, int]()
    for entry in entries:
        name, layout = _parse_entry(entry, partitions)
        names.append(name)
        layout_of.append(numbers.setdefault(layout, len(numbers)))
    if len(set(names)) < len(names):
        raise Damaged("two tensors have the same name")
    layouts = list(numbers)

    def make(row: int, name: str) -> Tensor:
        return _tensor(saved, row, name, layouts[layout_of[row]], partitions)

    metadata = expect(index.get("metadata", {}), dict, "metadata")
    carried = {key: value for key, value in metadata.items() if isinstance(value, str)}
    boxes = sum(len(each) for each in partitions if isinstance(each, list))
    size = _BOX_BYTES * (boxes + len(layouts)) + 4 * len(names)
    return Manifest(TensorTable(names, make, size), metadata, carried)
