"""An axis that is cut into chunks of unequal sizes."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Edges:
    runs: tuple[tuple[int, int], ...]
    """A size, and how many chunks in a row have it. Both are positive."""

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(size * count for size, count in self.runs)]

    @cached_property
    def _cells(self) -> list[int]:
        return [0, *itertools.accumulate(count for _, count in self.runs)]

    @cached_property
    def sizes(self) -> frozenset[int]:
        return frozenset(size for size, _ in self.runs)

    @cached_property
    def largest(self) -> int:
        return max(self.sizes, default=1)

    @property
    def length(self) -> int:
        return self._starts[-1]

    def cell(self, index: int) -> int:
        run = bisect.bisect_right(self._starts, index) - 1
        return self._cells[run] + (index - self._starts[run]) // self.runs[run][0]

    def span(self, cell: int) -> range:
        run = bisect.bisect_right(self._cells, cell) - 1
        size = self.runs[run][0]
        start = self._starts[run] + (cell - self._cells[run]) * size
        return range(start, start + size)

    def split(self, indices: range) -> Iterator[tuple[int, slice]]:
        """As `Grid.split`."""
        position = 0
        while position < len(indices):
            cell = self.cell(indices[position])
            end = min(len(indices), -((indices.start - self.span(cell).stop) // indices.step))
            yield cell, slice(position, end)
            position = end
