"""Beam transforms over pairs of an index and the values there."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.api.arrays.array import LazyArray
from arrayfs.core.api.arrays.futures import Future
from arrayfs.core.api.arrays.grids import read_grid, rounded_up
from arrayfs.core.api.extras import extra
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import MiB
from arrayfs.core.numeric.blocks import as_slices, cell_region
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.writing.targets import write_grid

beam = extra("apache_beam", "beam")

Index = tuple[slice, ...]

_IN_FLIGHT = 32
_IN_FLIGHT_BYTES = 64 * MiB
_FANOUT = 1000  # The most runs of chunks that one element is split into.
_LEAST_RUNS = 64


class ReadChunks(beam.PTransform):  # type: ignore[misc, name-defined]
    """A pair `(index, array[index])` for each chunk, or for each block of `chunks`.

    An index is a tuple of slices. `chunks` are rounded up to whole chunks of the array.
    """

    def __init__(self, array: LazyArray, chunks: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self._array = _checked(array)
        cells = read_grid(array)
        self._grids = cells if chunks is None else rounded_up(array, cells, chunks)

    def expand(self, pipeline: Any) -> Any:
        shape, grids = self._array.shape, self._grids
        count = math.prod(_counts(shape, grids))
        size = math.prod(min(g.size, n) for g, n in zip(grids, shape, strict=True))
        fitting = _IN_FLIGHT_BYTES // max(1, size * self._array.dtype.itemsize)
        run = max(1, min(_IN_FLIGHT, fitting, count // _LEAST_RUNS))
        # In two steps, so that the pipeline's description stays small for millions of chunks.
        return (
            pipeline
            | "Ranges" >> beam.Create(list(_split((0, count), run * _FANOUT)))
            | "Runs" >> beam.FlatMap(_split, run)
            | "Spread" >> beam.Reshuffle()
            | "Read" >> beam.FlatMap(_read, self._array, grids)
        )


class WriteChunks(beam.PTransform):  # type: ignore[misc, name-defined]
    """Write each pair `(index, values)`. A bundle is finished only when all of it is stored."""

    def __init__(self, array: LazyArray) -> None:
        super().__init__()
        write_grid(_checked(array)._array())  # Raises ReadOnly now rather than in a worker.
        self._array = array

    def expand(self, pairs: Any) -> Any:
        return pairs | "Write" >> beam.ParDo(_Write(self._array))


class _Write(beam.DoFn):  # type: ignore[misc, name-defined]
    def __init__(self, array: LazyArray) -> None:
        super().__init__()
        self._array = array

    def start_bundle(self) -> None:
        self._pending: deque[Future[None]] = deque()

    def process(self, pair: tuple[Any, Any]) -> None:
        index, values = pair
        self._pending.append(self._array[index].write(values, wait=False))
        if len(self._pending) > _IN_FLIGHT:
            self._pending.popleft().result()

    def finish_bundle(self) -> None:
        while self._pending:
            self._pending.popleft().result()


def _checked(array: LazyArray) -> LazyArray:
    if not isinstance(array, LazyArray):
        raise BadRequest(f"give an array from arrayfs.open or create, not a {type(array).__name__}")
    return array


def _counts(shape: Sequence[int], grids: Sequence[Grid]) -> list[int]:
    return [grid.count(range(size)) for size, grid in zip(shape, grids, strict=True)]


def _split(numbers: tuple[int, int], step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, numbers[1])) for start in range(*numbers, step))


def _read(
    numbers: tuple[int, int], array: LazyArray, grids: Sequence[Grid]
) -> Iterator[tuple[Index, NDArray[Any]]]:
    shape = array.shape
    cells = (np.unravel_index(number, _counts(shape, grids)) for number in range(*numbers))
    indexes = [as_slices(cell_region(shape, grids, list(map(int, cell)))) for cell in cells]
    reads = [array[index].read(wait=False) for index in indexes]
    for index, read in zip(indexes, reads, strict=True):
        yield index, read.result()
