"""Making one batch of a `Loader`, in whichever process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Batch: TypeAlias = dict[str, Any]


class Source(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


class Job(NamedTuple):
    seed: int
    step: int
    """That of the first record."""
    indices: list[int]


@dataclass(frozen=True)
class Recipe:
    source: Source
    fns: Sequence[Callable[..., Mapping[str, Any]]]

    def make(self, job: Job) -> Batch:
        if several := getattr(self.source, "__getitems__", None):
            points = list(several(job.indices))
        else:
            points = [self.source[index] for index in job.indices]
        for slot, index in enumerate(job.indices):
            try:
                for fn in self.fns:
                    points[slot] = fn(points[slot], seed=[job.seed, job.step + slot])
                if not isinstance(points[slot], Mapping):
                    raise TypeError(f"a record must be a dict, not {type(points[slot]).__name__}")
                if points[slot].keys() != points[0].keys():
                    raise ValueError(
                        f"the records of a batch differ in keys: {list(points[0])} and "
                        f"{list(points[slot])}"
                    )
            except Exception as error:
                error.add_note(f"at step {job.step + slot}, record {index}")
                raise
        return {key: _collate(key, [point[key] for point in points]) for key in points[0]}


def _collate(key: str, values: list[Any]) -> Any:
    """Numbers and arrays are stacked. NumPy would cut the trailing zeros off bytes and text."""
    if not all(map(_is_numeric, values)):
        return values
    try:
        if all(type(value) is int for value in values) and max(values) >> 63 > 0:
            return np.array(values, np.uint64)  # NumPy would round them to floats.
        return np.array(values)
    except OverflowError:
        return values
    except ValueError:
        shapes = sorted({np.shape(value) for value in values})[:4]
        raise ValueError(
            f"the arrays of {key!r} in a batch differ in shape: {shapes}; crop or pad them in fns"
        ) from None


def _is_numeric(value: Any) -> bool:
    # A list stays one, or a sequence column would change its type with the lengths in a batch.
    is_text = isinstance(value, str | bytes)
    return not is_text and (isinstance(value, int | float | complex) or hasattr(value, "__array__"))
