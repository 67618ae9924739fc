"""A tensor that is stored as boxes of any sizes, as TensorFlow's sliced variables are."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext

_CONCURRENT_PIECES = 64


def check_cover(shape: Sequence[int], boxes: Sequence[Region]) -> None:
    """Every element must lie in exactly one of `boxes`."""
    if len(boxes) > limits.TENSOR_SLICES:
        raise TooLarge(f"{len(boxes):,} slices are over the limit of {limits.TENSOR_SLICES:,}")
    for axis, size in itertools.chain.from_iterable(zip(b, shape, strict=True) for b in boxes):
        if not 0 <= axis.start <= axis.stop <= size:
            raise Damaged("a slice reaches outside the tensor")
    filled = [box for box in boxes if regions.count(box)]
    starts = np.array([[axis.start for axis in box] for box in filled], np.int64)
    stops = np.array([[axis.stop for axis in box] for box in filled], np.int64)
    for at in range(1, len(filled)):
        if ((starts[:at] < stops[at]) & (starts[at] < stops[:at])).all(axis=1).any():
            raise Damaged("two of its slices overlap")
    if sum(map(regions.count, filled)) != math.prod(shape):
        raise Damaged("its slices leave a gap")


class SlicedArray(Array):
    def __init__(
        self,
        shape: Sequence[int],
        pieces: Sequence[tuple[Region, Array]],
        cell: Sequence[int] = (),
    ) -> None:
        """The boxes of `pieces` have passed `check_cover`. `cell` is their chunks' shape."""
        first = pieces[0][1]
        cell = cell or Layout.dense(shape, first.dtype, range(len(shape))).contiguous_cell(4 * MiB)
        axes = [Axis(size, Grid(max(1, n))) for size, n in zip(shape, cell, strict=True)]
        super().__init__(first.engine, first.name, first.format, axes, first.dtype, {})
        self.depth = first.depth
        self._pieces = pieces

    def cost(self, region: Region) -> Cost:
        return Cost.total(piece.cost(inside) for piece, inside, _ in self._touched(region))

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        await for_each(
            lambda job: job[0].read_with(job[1], out[regions.as_index(job[2])], context),
            list(self._touched(region)),
            _CONCURRENT_PIECES,
        )

    def _touched(self, region: Region) -> Iterator[tuple[Array, Region, Region]]:
        """Each piece that holds some of `region`, with that part in it and in the region."""
        for box, piece in self._pieces:
            positions = tuple(
                range(_before(wanted, held.start), _before(wanted, held.stop))
                for wanted, held in zip(region, box, strict=True)
            )
            if all(positions):
                inside = tuple(
                    range(axis.start - held.start, axis.stop - held.start, axis.step)
                    for axis, held in zip(regions.select(region, positions), box, strict=True)
                )
                yield piece, inside, positions


def _before(indices: range, bound: int) -> int:
    return len(range(indices.start, min(indices.stop, bound), indices.step))
