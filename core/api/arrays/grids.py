"""Where an open array is best cut into the blocks of Dask or Beam."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.array import Array
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.writing.targets import why_read_only, write_grid


class OpenArray(Protocol):
    """The part of `LazyArray` that is used here. Importing that class would be circular."""

    @property
    def chunks(self) -> tuple[int, ...]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...
    def _array(self) -> Array: ...
    def __getitem__(self, index: Any) -> Any: ...


def read_grid(array: OpenArray) -> tuple[Grid, ...]:
    """The boundaries of chunks, which a slice may have shifted. `grids` alone can be finer."""
    inner = array._array()
    if why_read_only(inner):
        return inner.grids
    stored, chunks = write_grid(inner), array.chunks
    return tuple(
        Grid(n, outer.phase % n) if n > grid.size and outer.size % n == 0 else grid
        for grid, outer, n in zip(inner.grids, stored, chunks, strict=True)
    )


def rounded_up(
    array: OpenArray, cells: Sequence[Grid], chunks: int | Sequence[int]
) -> tuple[Grid, ...]:
    """Round `chunks` up to whole `cells`. One number applies to all axes; -1 is a whole axis."""
    try:
        given = chunks if isinstance(chunks, Sequence) else [chunks] * array.ndim
        sizes = list(map(operator.index, given))
    except TypeError:
        sizes = [0]
    if len(sizes) != array.ndim or not all(size > 0 or size == -1 for size in sizes):
        raise BadRequest(f"chunks must be {array.ndim} positive numbers or -1, not {brief(chunks)}")
    return tuple(
        Grid(max(1, -(-(size if size > 0 else whole + phase) // cell)) * cell, phase)
        for size, whole, (cell, phase) in zip(sizes, array.shape, cells, strict=True)
    )
