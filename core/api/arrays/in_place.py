"""Storing a Dask array into an array that it reads: no block may be stored before it is read."""

import itertools
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from arrayfs.core.api.arrays.grids import OpenArray
from arrayfs.core.api.arrays.ordering import footprint_of, stored_under
from arrayfs.core.base.errors import BadRequest


class Tasks(NamedTuple):
    """Those of the key `(name, *position)`, which each read or write a block of `array`."""

    name: str
    array: OpenArray
    sizes: Sequence[Sequence[int]]

    def boxes(self, graph: Mapping[Hashable, Any]) -> Iterator[tuple[Hashable, Sequence[range]]]:
        """Around the stored elements of each task that is in `graph`."""
        bounds = [[0, *itertools.accumulate(axis)] for axis in self.sizes]
        for position in np.ndindex(*map(len, self.sizes)):
            if (key := (self.name, *position)) in graph:
                index = tuple(slice(*b[i : i + 2]) for b, i in zip(bounds, position, strict=True))
                if footprint := footprint_of(self.array[index]._array()):
                    yield key, footprint.box


def share_storage(*arrays: OpenArray) -> bool:
    stored = [stored_under(array._array()) for array in arrays]
    # The shape counts too, since the levels of a pyramid may share one folder.
    places = {None if each is None else (each.folder.locate(), each.shape) for each in stored}
    return len(places) == 1 and None not in places


def check_order(
    reads: Sequence[Tasks], writes: Tasks, needs: Mapping[Hashable, Sequence[Hashable]]
) -> None:
    """Raise BadRequest unless each write `needs`, in the end, every read of what it replaces."""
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
