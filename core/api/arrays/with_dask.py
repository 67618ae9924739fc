"""Dask arrays whose blocks are whole chunks or shards, so that no two tasks share an object."""

import itertools
import uuid
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.api.arrays import transactions
from arrayfs.core.api.arrays.grids import OpenArray, read_grid, rounded_up
from arrayfs.core.api.arrays.ordering import footprint_of, stored_under
from arrayfs.core.api.extras import extra
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.numeric.blocks import block_grid, cuts
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.writing.targets import write_grid


class Tasks(NamedTuple):
    """The tasks with the keys `(name, *position)`. Each reads or writes a block of `array`."""

    name: str
    array: OpenArray
    sizes: Sequence[Sequence[int]]

    def boxes(self, graph: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, Sequence[range]]]:
        """For each task that is in `graph`, its key and the box of stored elements it touches."""
        bounds = [[0, *itertools.accumulate(axis)] for axis in self.sizes]
        for position in np.ndindex(*map(len, self.sizes)):
            if (key := (self.name, *position)) in graph:
                index = tuple(slice(*b[i : i + 2]) for b, i in zip(bounds, position, strict=True))
                if footprint := footprint_of(self.array[index]._array()):
                    yield key, footprint.box


class _Blocks:
    """An array as Dask expects one: indexing reads."""

    def __init__(self, array: OpenArray, reads: Tasks | None = None) -> None:
        self.array, self.reads = array, reads
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, index: Any) -> NDArray[Any]:
        return np.asarray(self.array[index])

    def __setitem__(self, index: Any, values: Any) -> None:
        self.array[index].write(values)


def to_dask(array: OpenArray, chunks: int | Sequence[int] | None) -> Any:
    arrays, dask = extra("dask.array", "dask"), extra("dask", "dask")
    if chunks is None:
        least = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // array.dtype.itemsize
        grids = block_grid(array.shape, read_grid(array), least, least)
    else:
        grids = rounded_up(array, read_grid(array), chunks)
    # A name from the URL would let a cluster answer with what it computed before a write.
    reads = Tasks(f"arrayfs-{uuid.uuid4().hex}", array, _sizes(array.shape, grids))
    return arrays.from_array(
        _Blocks(array, reads),
        reads.sizes,
        name=reads.name,
        fancy=False,
        meta=np.empty((0,) * array.ndim, array.dtype),
    )


def store(values: Any, array: OpenArray, *, compute: bool = True) -> Any:
    """Write the Dask array `values`, broadcast to the shape of `array`.

    Its blocks are cut anew where they would share a chunk or shard. Without `compute`, gives a
    Dask collection that writes when it is computed.
    """
    arrays, grids = extra("dask.array", "dask"), write_grid(array._array())
    if transactions.current():
        raise BadRequest("storing a Dask array cannot be part of a transaction")
    try:
        values = arrays.broadcast_to(values, array.shape)
    except ValueError as error:
        raise BadRequest(
            f"values of the shape {values.shape} do not fit an array of the shape {array.shape}"
        ) from error
    if all(array.shape):
        values = values.rechunk(tuple(map(_aligned, values.chunks, grids)))
    # Not `dask.array.store`, whose tasks a cluster may take for those of an earlier call.
    stored = values.map_blocks(
        _write_block,
        _Blocks(array),
        name=f"arrayfs-store-{uuid.uuid4().hex}",
        chunks=tuple((1,) * len(sizes) for sizes in values.chunks),
        meta=np.empty((0,) * array.ndim, bool),
    )
    if reads := [each for each in _reads_in(values) if _share_storage(each.array, array)]:
        stored = _in_place(stored, reads, Tasks(stored.name, array, values.chunks))
    if not compute:
        return stored
    stored.compute()
    return None


def _reads_in(values: Any) -> Iterator[Tasks]:
    for name, layer in values.dask.layers.items():
        if str(name).startswith("original-arrayfs-"):  # Where `from_array` keeps its argument.
            for held in layer.values():
                if isinstance(blocks := getattr(held, "value", held), _Blocks) and blocks.reads:
                    yield blocks.reads


def _in_place(stored: Any, reads: Sequence[Tasks], writes: Tasks) -> Any:
    keys = [(stored.name, *position) for position in np.ndindex(*stored.numblocks)]
    graph, needs = extra("dask.optimization", "dask").cull(dict(stored.dask), keys)
    _check_order(reads, writes, needs)
    # As plain tasks, since fusing layers would repeat a read in each task that uses it.
    return type(stored)(graph, stored.name, stored.chunks, meta=stored._meta)


def _write_block(values: Any, target: _Blocks, block_info: Any = None) -> NDArray[np.bool_]:
    target[tuple(slice(*bounds) for bounds in block_info[0]["array-location"])] = values
    return np.ones((1,) * target.ndim, bool)


def _sizes(shape: Sequence[int], grids: Sequence[Grid]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(len, axis)) or (0,) for axis in map(cuts, shape, grids))


def _aligned(sizes: Sequence[int], grid: Grid) -> tuple[int, ...]:
    """Each boundary moves to the nearest one of `grid`."""
    *inner, end = np.cumsum(sizes).tolist()
    moved = {grid.start(grid.cell(bound + grid.size // 2)) for bound in inner}
    return tuple(np.diff([0, *sorted(b for b in moved if 0 < b < end), end]).tolist())


def _share_storage(*arrays: OpenArray) -> bool:
    stored = [stored_under(array._array()) for array in arrays]
    # The shape counts too, since the levels of a pyramid may share one folder.
    places = {None if each is None else (each.folder.locate(), each.shape) for each in stored}
    return len(places) == 1 and None not in places


def _check_order(
    reads: Sequence[Tasks], writes: Tasks, needs: Mapping[Hashable, Sequence[Hashable]]
) -> None:
    """Raise BadRequest unless each write depends on every read of the elements it replaces."""
    boxes = dict(box for tasks in reads for box in tasks.boxes(needs))
    if not (keys := list(boxes)):
        return
    starts = np.array([[axis.start for axis in box] for box in boxes.values()])
    stops = np.array([[axis.stop for axis in box] for box in boxes.values()])
    for key, box in writes.boxes(needs):
        meets = (starts < [axis.stop for axis in box]) & (stops > [axis.start for axis in box])
        if not _waits_for(key, {keys[i] for i in np.flatnonzero(meets.all(axis=1))}, needs):
            raise BadRequest(
                f"{writes.array._array().name}: the Dask array reads blocks that storing it may "
                "have replaced by then; store it in another array, or compute it first"
            )


def _waits_for(
    key: Hashable, missing: set[Hashable], needs: Mapping[Hashable, Sequence[Hashable]]
) -> bool:
    seen, queue = {key}, deque([key])
    while missing and queue:
        found = set(needs[queue.popleft()]) - seen
        missing -= found
        seen |= found
        queue.extend(found)
    return not missing
