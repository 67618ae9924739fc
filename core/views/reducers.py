"""How a block of elements becomes one, by TensorStore's rules.

Blocks arrive as an array in which each axis is split in two: which block, and where within it.
So the odd axes are those to reduce.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.limits import RANK
from arrayfs.core.codecs.delivery import reducing
from arrayfs.core.numeric.dtypes import DType, integer_bounds, kind_of, widened

_SLICED_FACTOR = 16  # Up to this, adding slices beats NumPy's reduction over a short axis.


class Reducer(ABC):
    kinds: str
    """The NumPy kinds of element that it works on."""

    def __init__(self, dtype: DType, block_size: int) -> None:
        self.dtype = dtype
        self._working = widened(dtype)

    @abstractmethod
    def reduce(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """One value a block."""

    @abstractmethod
    def reduce_known(self, blocks: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        """The same for blocks that have `counts` elements, and are `neutral` elsewhere."""

    @abstractmethod
    def neutral(self) -> NDArray[Any]:
        """What stands in for a missing element."""

    def _last(self, descending: bool = False) -> NDArray[Any]:
        """The value that sorts last. `fmin` and `fmax` skip NaN and NaT."""
        kind = self._working.kind
        if kind in "iu":
            value: object = integer_bounds(self.dtype)[not descending]
        else:
            value = {"f": math.nan, "b": not descending}.get(kind, "NaT")
        return np.array(value, self._working)


class Accumulator(Reducer):
    """A reducer that can take a block in parts, and so never needs all of it at once."""

    combine: np.ufunc

    @abstractmethod
    def partial(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """What these parts add to their blocks; parts are merged with `combine`."""

    @abstractmethod
    def start(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """The state of blocks of which nothing is seen yet."""

    @abstractmethod
    def finish(self, state: NDArray[Any], count: Any) -> NDArray[Any]:
        """`count` is the number of elements in each block, or in all alike."""

    def reduce(self, blocks: NDArray[Any]) -> NDArray[Any]:
        return self.finish(self.partial(blocks), math.prod(blocks.shape[1::2]))

    def reduce_known(self, blocks: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        return self.finish(self.partial(blocks), counts)

    def neutral(self) -> NDArray[Any]:
        return np.zeros((), self._working)

    def _fold(self, blocks: NDArray[Any], dtype: DType) -> NDArray[Any]:
        """Combine over the odd axes, the slowest first, where the work is on long runs."""
        if blocks.dtype == self.dtype != self._working:
            blocks = blocks.astype(self._working)
        kind = dtype.type  # A ufunc refuses a dtype with a time unit.
        for axis in range(1, blocks.ndim // 2 + 1):
            parts = np.moveaxis(blocks, axis, 0)
            if len(parts) == 1:
                blocks = parts[0]
            elif len(parts) > _SLICED_FACTOR:
                blocks = self.combine.reduce(parts, 0, dtype=kind)
            else:
                blocks = self.combine(parts[0], parts[1], dtype=kind)
                for part in parts[2:]:
                    self.combine(blocks, part, out=blocks)
        return blocks.astype(dtype, copy=False)


class Mean(Accumulator):
    kinds = "biufc"
    combine = np.add

    def __init__(self, dtype: DType, block_size: int) -> None:
        super().__init__(dtype, block_size)
        kind = kind_of(dtype)
        bits = 8 * dtype.itemsize + block_size.bit_length()
        self._exact = kind in "biu"
        # Sums that could overflow 64 bits are kept as two: of the high and of the low halves.
        self._halves = self._exact and bits > 62
        if not self._exact:
            self._sum = np.promote_types(self._working, np.float64 if block_size > 512 else "f4")
        else:
            self._sum = np.dtype(np.int32 if bits <= 30 else np.int64)

    def start(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.zeros(
            (*shape, 2) if self._halves else shape, object if self._halves else self._sum
        )

    def reduce(self, blocks: NDArray[Any]) -> NDArray[Any]:
        # A sum of floats has the precision that suits whole blocks, which these may not be.
        means = _natively(blocks, "mean", self.dtype) if self._exact else None
        return super().reduce(blocks) if means is None else means

    def partial(self, blocks: NDArray[Any]) -> NDArray[Any]:
        if self._sum == np.int32 and (sums := _natively(blocks, "sum", self._sum)) is not None:
            return sums
        if not self._halves:
            return self._fold(blocks, self._sum)
        wide = blocks if blocks.dtype.itemsize == 8 else blocks.astype(np.int64)
        halves = [(wide >> 32).astype(np.int64), (wide & 0xFFFFFFFF).astype(np.int64)]
        return np.stack([self._fold(half, self._sum) for half in halves], axis=-1)

    def finish(self, state: NDArray[Any], count: Any) -> NDArray[Any]:
        if not self._exact:
            return np.asarray(state / np.asarray(count, state.real.dtype)).astype(self.dtype)
        if self._halves:
            high, low = state[..., 0], state[..., 1]
            rest = (high % count << 32) + low
            quotient, remainder = (high // count << 32) + rest // count, rest % count
        else:
            quotient = state // count
            remainder = state - quotient * count
        # Halves go to the even neighbour. For bool, that is the majority with ties false.
        rounded = quotient + (2 * remainder + (quotient & 1) > count)
        return np.asarray(rounded).astype(self._working).astype(self.dtype, copy=False)


def count_true(blocks: NDArray[np.bool_]) -> NDArray[Any]:
    """Summed as a mean's elements are, which is much quicker than `sum` over the odd axes."""
    flags = blocks.view(np.uint8)
    return Mean(flags.dtype, math.prod(blocks.shape[1::2])).partial(flags)


def _natively(blocks: NDArray[Any], method: str, dtype: DType) -> NDArray[Any] | None:
    """One value of `dtype` a block, or None if there is no native code for these."""
    factors = tuple(size if axis % 2 else 1 for axis, size in enumerate(blocks.shape))
    if not blocks.size or blocks.ndim > RANK:
        return None
    if not (delivery := reducing(blocks.dtype, factors, method)):
        return None
    result = np.empty(blocks.shape[::2], dtype)
    delivery.deliver(blocks, np.expand_dims(result, tuple(range(1, blocks.ndim, 2))))
    return result


class _Extreme(Accumulator):
    """NaN is skipped, unless a block has nothing else."""

    kinds = "biufMm"
    _is_min: bool

    def neutral(self) -> NDArray[Any]:
        return self._last(descending=not self._is_min)

    def start(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.full(shape, self.neutral())

    def partial(self, blocks: NDArray[Any]) -> NDArray[Any]:
        found = _natively(blocks, "min" if self._is_min else "max", blocks.dtype)
        return self._fold(blocks, self._working) if found is None else found

    def finish(self, state: NDArray[Any], count: Any) -> NDArray[Any]:
        return np.asarray(state).astype(self.dtype, copy=False)


class Min(_Extreme):
    combine = np.fmin
    _is_min = True


class Max(_Extreme):
    combine = np.fmax
    _is_min = False


class _Sorting(Reducer):
    def neutral(self) -> NDArray[Any]:
        return self._last()

    def reduce(self, blocks: NDArray[Any]) -> NDArray[Any]:
        return self.reduce_known(blocks, np.array(math.prod(blocks.shape[1::2])))

    def reduce_known(self, blocks: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        rank = blocks.ndim // 2
        grouped = blocks.transpose([*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])
        rows = grouped.astype(self._working, order="C").reshape(math.prod(blocks.shape[::2]), -1)
        rows.sort(axis=1)
        chosen = self._choose(rows, counts.ravel())
        return chosen.reshape(blocks.shape[::2]).astype(self.dtype, copy=False)

    @abstractmethod
    def _choose(self, rows: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        """One of the first `counts` elements of each sorted row."""


class Median(_Sorting):
    kinds = "biufMm"

    def _choose(self, rows: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        chosen: NDArray[Any] = rows[np.arange(len(rows)), (counts - 1) // 2]
        return chosen


class Mode(_Sorting):
    kinds = "biufcMmSU"

    def _choose(self, rows: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        positions = np.arange(rows.shape[1], dtype=np.min_scalar_type(rows.shape[1]))
        run_starts = np.zeros(rows.shape, positions.dtype)
        np.multiply(rows[:, 1:] != rows[:, :-1], positions[1:], out=run_starts[:, 1:])
        np.maximum.accumulate(run_starts, axis=1, out=run_starts)
        # The first of the longest runs ends first, so the smallest value wins a tie.
        lengths = positions - run_starts
        if counts.min() < rows.shape[1]:
            lengths *= positions < counts[:, None]
        ends = lengths.argmax(axis=1)
        chosen: NDArray[Any] = rows[np.arange(len(rows)), ends]
        return chosen


REDUCERS: dict[str, type[Reducer]] = {
    "mean": Mean,
    "median": Median,
    "mode": Mode,
    "min": Min,
    "max": Max,
}
