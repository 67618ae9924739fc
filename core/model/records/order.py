"""Which record of a dataset stands at each position of a view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import TooLarge
from arrayfs.core.base.limits import human_size
from arrayfs.core.runtime.engine import Engine


class Shuffle(NamedTuple):
    length: int
    seed: int
    epoch: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.length)

    @property
    def size(self) -> int:
        return self.length * self.dtype.itemsize

    def permutation(self) -> NDArray[Any]:
        """Equal to `default_rng([seed, epoch]).permutation(length)`, in a narrower type."""
        numbers = np.arange(self.length, dtype=self.dtype)
        np.random.default_rng([self.seed, self.epoch]).shuffle(numbers)
        return numbers

    def check(self, engine: Engine, subject: str) -> None:
        if self.size > engine.budget // 2:
            raise TooLarge(
                f"{subject}: the order of {self.length:,} shuffled records takes "
                f"{human_size(self.size)}, over the limit of half the memory budget; "
                "raise it, or take a shard first"
            )

    async def cached(self, engine: Engine) -> NDArray[Any]:
        make = partial(engine.compute, self.permutation, self.size)
        return await engine.cached(("shuffle", self), make, lambda _: self.size)


@dataclass(frozen=True)
class Order:
    """A chain of maps from positions to positions. The last step is applied first."""

    steps: tuple[Sequence[int] | Shuffle, ...]

    @property
    def length(self) -> int:
        last = self.steps[-1]
        return last.length if isinstance(last, Shuffle) else len(last)

    @property
    def shuffled_extent(self) -> int | None:
        """The length of the range of records that it reads out of order; None if it is in order."""
        first = self.steps[0]
        if len(self.steps) == 1 or not first or not isinstance(first, range):
            return None
        return abs(first[-1] - first[0]) + 1

    @property
    def unshuffled(self) -> "Order":
        """The same records without the last shuffles, which only change their order."""
        *before, last = self.steps
        return Order(tuple(before)).unshuffled if isinstance(last, Shuffle) else self

    def sliced(self, part: slice) -> "Order":
        *before, last = self.steps
        if isinstance(last, Shuffle):
            return self.then(range(last.length)[part])
        return Order((*before, last[part]))

    def then(self, step: Sequence[int] | Shuffle) -> "Order":
        return Order((*self.steps, step))

    async def all_numbers(self, engine: Engine) -> NDArray[Any]:
        numbers = np.arange(self.length)
        for step in reversed(self.steps):
            if isinstance(step, Shuffle):
                numbers = (await step.cached(engine))[numbers].astype(np.int64)
            elif isinstance(step, range):
                numbers = step.start + (step.step if len(step) > 1 else 0) * numbers
            else:
                numbers = np.asarray(step, np.int64)[numbers]
        return numbers

    async def numbers(self, engine: Engine, positions: Sequence[int]) -> Sequence[int]:
        for step in reversed(self.steps):
            if not isinstance(step, Shuffle):
                positions = [step[position] for position in positions]
            elif positions:
                positions = (await step.cached(engine))[list(positions)].tolist()
        return positions
