"""Several arrays as one: end to end along an axis, or stacked along a new one."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge
from arrayfs.core.base.tasks import for_each
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.numeric.dtypes import kind_of
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.alignment import with_same_meaning
from arrayfs.core.views.attributes import channel_axis, regridded, without
from arrayfs.core.views.indexed import Pick, reindex, whole_axes

_CONCURRENT_PARTS = 64


class Concatenated(Array):
    """What the parts agree on, of their axes and attributes, holds for the whole."""

    def __init__(self, name: str, format: str, parts: Sequence[Array], axis: int) -> None:
        parts = with_same_meaning(parts)
        _check_alike(parts, axis)
        first = parts[0]
        self.parts = [part for part in parts if part.shape[axis]]
        self._starts = [0, *itertools.accumulate(part.shape[axis] for part in self.parts)]
        if self._starts[-1] > limits.FILE_BYTES:
            raise TooLarge(f"{name}: the joined axis is over the limit of 2^63 - 1")
        self._axis = axis
        axes = [_common(same) for same in zip(*(part.axes for part in parts), strict=True)]
        lead = (self.parts or parts)[0].axes[axis]
        grid = lead.grid if lead.grid.size < lead.size else Grid(max(1, lead.size))
        axes[axis] = dataclasses.replace(
            axes[axis],
            size=self._starts[-1],
            grid=grid,
            origin=0,
            translation=lead.translation if axes[axis].spacing else None,
        )
        stated = [regridded(part.attributes) for part in parts]
        attributes = {
            key: value
            for key, value in stated[0].items()
            if all(_same(each.get(key), value) for each in stated)
        }
        if axis == channel_axis([each.label for each in axes]):
            attributes = without(attributes, ["omero"])
        engine = max((part.engine for part in parts), key=lambda engine: engine.nesting)
        super().__init__(engine, name, format, axes, first.dtype, attributes)
        self.depth = max(part.depth for part in parts)
        self.is_segmentation = any(part.is_segmentation for part in parts)
        if kind_of(self.dtype) in "iuf":
            # The parts have the same markers but for NaN, though they may declare them differently.
            markers = max((cf.missing_values(part).tolist() for part in parts), key=len)
            if markers and len(cf.missing_values(self)) < len(markers):
                self.missing = markers[0]
                if others := [marker for marker in markers[1:] if math.isfinite(marker)]:
                    attributes["missing_value"] = others

    def cost(self, region: Region) -> Cost:
        return Cost.total(part.cost(inside) for part, inside, _ in self._touched(region))

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        async def read(job: tuple[Array, Region, slice]) -> None:
            part, inside, positions = job
            await part.read_with(inside, out[(*[slice(None)] * self._axis, positions)], context)

        await for_each(read, self._touched(region), _CONCURRENT_PARTS)

    def _touched(self, region: Region) -> Iterator[tuple[Array, Region, slice]]:
        """Each part in `region`, what is wanted of it, and where that goes on the joined axis."""
        wanted, position = region[self._axis], 0
        while position < len(wanted):
            number = bisect.bisect_right(self._starts, wanted[position]) - 1
            start, stop = self._starts[number : number + 2]
            indices = range(wanted[position] - start, min(wanted.stop, stop) - start, wanted.step)
            inside = (*region[: self._axis], indices, *region[self._axis + 1 :])
            yield self.parts[number], inside, slice(position, position + len(indices))
            position += len(indices)


def stack(name: str, format: str, parts: Sequence[Array], axis: int, label: str) -> Array:
    parts = with_same_meaning(parts)
    _check_alike(parts, None)

    def lifted(part: Array) -> Array:
        picks = whole_axes(part)
        picks.insert(axis, Pick(None, range(1), label=label))
        return reindex(part, picks, {})

    return Concatenated(name, format, [lifted(part) for part in parts], axis)


def _check_alike(parts: Sequence[Array], axis: int | None) -> None:
    def outline(part: Array) -> list[int | None]:
        return [None if number == axis else size for number, size in enumerate(part.shape)]

    first = parts[0]
    for part in parts:
        if part.dtype != first.dtype:
            raise BadRequest(
                f"{part.name} is {part.dtype} where {first.name} is {first.dtype}; "
                "add the same cast= to every path"
            )
        if outline(part) != outline(first):
            raise BadRequest(
                f"{part.name} has the shape {list(part.shape)}, which does not fit the "
                f"{list(first.shape)} of {first.name}"
            )


def _same(ours: object, theirs: object) -> bool:
    return ours == theirs or (ours != ours and theirs != theirs)


def _common(axes: Sequence[Axis]) -> Axis:
    first = axes[0]
    measured = all((axis.spacing, axis.unit) == (first.spacing, first.unit) for axis in axes)
    return Axis(
        first.size,
        first.grid,
        first.origin if all(axis.origin == first.origin for axis in axes) else 0,
        first.label if all(axis.label == first.label for axis in axes) else "",
        first.spacing if measured else None,
        first.unit if measured else "",
        first.translation if all(axis.position == first.position for axis in axes) else None,
    )
