"""An axis that is cut into chunks of unequal sizes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Edges:
    """Its methods take a number or an array of them, and give the same."""

    runs: tuple[tuple[int, int], ...]
    """A size, and how many chunks in a row have it. Both are positive."""

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return _offsets(size * count for size, count in self.runs)

    @cached_property
    def _cells(self) -> NDArray[np.int64]:
        return _offsets(count for _, count in self.runs)

    @cached_property
    def _sizes(self) -> NDArray[np.int64]:
        return np.array([size for size, _ in self.runs], np.int64)

    @cached_property
    def sizes(self) -> frozenset[int]:
        return frozenset(size for size, _ in self.runs)

    @cached_property
    def largest(self) -> int:
        return max(self.sizes, default=1)

    @property
    def length(self) -> int:
        return int(self._starts[-1])

    def cell(self, index: Any) -> Any:
        run = self._starts.searchsorted(index, "right") - 1
        return self._cells[run] + (index - self._starts[run]) // self._sizes[run]

    def start(self, cell: Any) -> Any:
        run = self._cells.searchsorted(cell, "right") - 1
        return self._starts[run] + (cell - self._cells[run]) * self._sizes[run]

    def size(self, cell: Any) -> Any:
        return self._sizes[self._cells.searchsorted(cell, "right") - 1]


def _offsets(lengths: Iterable[int]) -> NDArray[np.int64]:
    """Runs may go on past the largest index that any array has. Those are never looked up."""
    return np.array(
        [min(at, _LARGEST) for at in itertools.accumulate(lengths, initial=0)], np.int64
    )
