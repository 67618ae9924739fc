"""`downsample=`: one value for each block of elements.

Blocks are aligned to coordinate 0, not to the array's origin, and those at an edge use only the
elements that exist. Missing values are skipped.
The input is read a tile at a time, so memory does not grow with the factors.
"""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge, brief
from arrayfs.core.base.limits import human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.delivery import reducing
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array, Axis, Conversion, Cost, View
from arrayfs.core.model.content import Verb
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import kind_of
from arrayfs.core.numeric.regions import Grid, Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.views.arguments import parse_integer, split_arguments
from arrayfs.core.views.attributes import channel_axis, regridded, with_channels, without
from arrayfs.core.views.elementwise import (
    CONCURRENT_TILES,
    TILE_BYTES,
    largest_tile_bytes,
    read_tile,
    tiles_of,
)
from arrayfs.core.views.indexed import Pick, reindex
from arrayfs.core.views.reducers import REDUCERS, Accumulator, count_true

_METHODS = ("stride", *REDUCERS)
_STATE_BYTES = 16
_WHOLE_BLOCKS_BYTES = 4 * TILE_BYTES  # A tile with more input than this is accumulated in parts.


@dataclass(frozen=True)
class _Blocks:
    """The blocks of one axis. Output `i` is cell `i` of `grid`, clipped to the input's `size`."""

    grid: Grid
    size: int

    def inputs(self, outputs: range) -> range:
        """From the first input of `outputs` to the last."""
        stop = self.grid.start(outputs[-1] + 1)
        return range(max(0, self.grid.start(outputs[0])), min(self.size, stop))

    def runs(self, inputs: range) -> list[tuple[slice, slice]]:
        """`inputs` as up to three runs of equal blocks: positions in it, and among its outputs."""
        factor = self.grid.size
        head = min(len(inputs), -(inputs.start + self.grid.phase) % factor)
        whole, tail = divmod(len(inputs) - head, factor)
        runs, position, output = [], 0, 0
        for length, count in ((head, 1), (whole * factor, whole), (tail, 1)):
            if length:
                runs.append((slice(position, position + length), slice(output, output + count)))
                position, output = position + length, output + count
        return runs

    def output_axis(self, axis: Axis) -> Axis:
        factor, chunk = self.grid.size, axis.grid.size
        common = math.gcd(chunk, factor)
        period, distance = chunk // common, self.grid.phase - axis.grid.phase
        if distance % common == 0 and min(period, factor // common) <= 4:
            # Some boundaries of blocks are boundaries of chunks: cut there.
            grid = Grid(period, -(distance // common) * pow(factor // common, -1, period) % period)
        else:
            grid = Grid(-(-chunk // factor))
        return dataclasses.replace(
            axis,
            size=self.grid.count(range(self.size)),
            grid=grid,
            origin=axis.origin // factor,
            translation=axis.position_of((factor - 1) / 2 - self.grid.phase),
            spacing=axis.spacing and axis.spacing * factor,
        )


class Downsampled(View):
    def __init__(self, base: Array, factors: Sequence[int], name: str) -> None:
        method = REDUCERS[name]
        self._blocks = [
            _Blocks(Grid(factor, axis.origin % factor), axis.size)
            for axis, factor in zip(base.axes, factors, strict=True)
        ]
        axes = [blocks.output_axis(a) for blocks, a in zip(self._blocks, base.axes, strict=True)]
        super().__init__(base, axes, base.dtype)
        self.depth = base.depth + 2  # Tiles, and above them the state that they accumulate into.
        block_size = math.prod(max(1, min(b.grid.size, b.size)) for b in self._blocks)
        self._block_bytes = block_size * base.dtype.itemsize
        self.factors = tuple(factors)
        self._reducer = method(cf.declared_dtype(base), block_size)
        self._markers = cf.missing_values(base)
        self._conversion = None
        if not self._markers.size and not any(blocks.grid.phase for blocks in self._blocks):
            clipped = tuple(max(1, min(b.grid.size, b.size)) for b in self._blocks)
            delivery_for = functools.partial(reducing, self._reducer.dtype, method=name)
            self._conversion = Conversion(delivery_for, clipped)
        self.attributes = with_channels(regridded(base.attributes), None)
        channels = channel_axis([axis.label for axis in axes])
        if channels is not None and factors[channels] > 1:
            self.attributes = without(self.attributes, ["omero"])
        if not issubclass(method, Accumulator) and self._block_bytes > limits.SORTED_BLOCK_BYTES:
            raise TooLarge(
                f"{base.name}: a block of {human_size(self._block_bytes)} is over the limit of "
                f"{human_size(limits.SORTED_BLOCK_BYTES)} for a method that sorts it"
            )

    def cost(self, region: Region) -> Cost:
        probe, repeats = [], 1
        for number, outputs in enumerate(region):
            apart = self._is_sparse(number, outputs)
            probe.append(self._blocks[number].inputs(outputs[-1:] if apart else outputs))
            if apart:  # Price one block, unclipped as far as the array allows, for all.
                probe[-1] = max(probe[-1], self._blocks[number].inputs(outputs[1:2]), key=len)
                repeats *= len(outputs)
        chunks, decoded = self.base.cost(tuple(probe))
        reduced = regions.count(tuple(probe)) * self.dtype.itemsize
        return Cost(chunks * repeats, max(decoded, reduced) * repeats)

    def _is_sparse(self, number: int, outputs: range) -> bool:
        """Whether whole chunks may lie between the blocks wanted, so that each is read alone."""
        skipped = (outputs.step - 1) * self._blocks[number].grid.size
        return len(outputs) > 1 and skipped >= max(2, self.base.grids[number].size)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        if self._conversion and all(len(axis) == 1 or axis.step == 1 for axis in region):
            inputs = tuple(b.inputs(axis) for b, axis in zip(self._blocks, region, strict=True))
            if await self.base.read_converted(inputs, out, context, self._conversion):
                return
        # Tiles are sized by the blocks that they span, those between the wanted ones included.
        spread, cuts = 1, []
        for number, outputs in enumerate(region):
            if self._is_sparse(number, outputs):
                cuts.append([range(at, at + 1) for at in range(len(outputs))])
            else:
                cuts.append([range(len(outputs))])
                spread *= outputs.step if len(outputs) > 1 else 1
        weight, limit = spread * self._block_bytes, largest_tile_bytes(self)
        if isinstance(self._reducer, Accumulator):
            most = limit // (spread * _STATE_BYTES)  # It needs room only for its outputs.
        else:
            most = min(limit, limits.SORTED_BLOCK_BYTES) // weight

        target = TILE_BYTES // weight

        def tiles() -> Iterator[Region]:
            for positions in itertools.product(*cuts):
                part = regions.select(region, positions)
                for tile in regions.tiles(part, self.grids, target, most):
                    yield regions.select(positions, tile)

        async def read(tile: Region) -> None:
            await self._read_tile(
                regions.select(region, tile), out[regions.as_index(tile)], context
            )

        await for_each(read, tiles(), CONCURRENT_TILES)

    async def _read_tile(self, outputs: Region, out: NDArray[Any], context: ReadContext) -> None:
        inputs = tuple(b.inputs(axis) for b, axis in zip(self._blocks, outputs, strict=True))
        spanned = tuple(axis[-1] - axis[0] + 1 for axis in outputs)
        wanted = tuple(slice(None, None, axis.step) for axis in outputs)
        size = regions.count(inputs) * self.dtype.itemsize
        out = out.view(self._reducer.dtype)
        if isinstance(self._reducer, Accumulator) and size > _WHOLE_BLOCKS_BYTES:
            out[...] = (await self._accumulate(self._reducer, inputs, spanned, context))[wanted]
            return

        def reduce(values: NDArray[Any]) -> None:
            result = out if out.shape == spanned else np.empty(spanned, out.dtype)
            with np.errstate(all="ignore"):
                for at, blocks in self._equal_blocks(inputs, values):
                    result[at] = self._reduce(blocks)
            if result is not out:
                out[...] = result[wanted]

        await read_tile(self.base, context, inputs, reduce)

    def _reduce(self, blocks: NDArray[Any]) -> NDArray[Any]:
        blocks, gaps = self._skip_missing(blocks)
        if gaps is None:
            return self._mark_missing(self._reducer.reduce(blocks), None)
        counts = math.prod(blocks.shape[1::2]) - gaps
        return self._mark_missing(self._reducer.reduce_known(blocks, np.maximum(counts, 1)), counts)

    def _skip_missing(self, blocks: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """`blocks` with missing elements made neutral, and how many each had, if any had some."""
        if not (self._markers.size and (missing := cf.is_missing(blocks, self._markers)).any()):
            return blocks, None
        neutral = self._reducer.neutral()
        known = np.where(missing, neutral, blocks.astype(neutral.dtype, copy=False))
        return known, count_true(missing)

    def _mark_missing(self, result: NDArray[Any], counts: NDArray[Any] | None) -> NDArray[Any]:
        """Mark the blocks that had no element, and no others."""
        if not self._markers.size:
            return result
        # A mean can happen to equal a marker, and would then read as a gap.
        for marker in np.sort(self._markers[self._markers == self._markers]):
            above = np.nextafter(marker, np.inf) if result.dtype.kind == "f" else marker + 1
            result = np.where(result == marker, above, result)
        return result if counts is None else np.where(counts, result, self._markers[0])

    async def _accumulate(
        self, reducer: Accumulator, inputs: Region, spanned: tuple[int, ...], context: ReadContext
    ) -> NDArray[Any]:
        lock = threading.Lock()
        grids = [blocks.grid for blocks in self._blocks]

        async def read(tile: Region) -> None:
            part = regions.select(inputs, tile)
            skipped = tuple(
                slice(grid.cell(some.start) - grid.cell(every.start), None)
                for grid, some, every in zip(grids, part, inputs, strict=True)
            )
            await read_tile(self.base, context, part, functools.partial(add, part, skipped))

        def add(part: Region, skipped: tuple[slice, ...], values: NDArray[Any]) -> None:
            target = state[skipped]
            with np.errstate(all="ignore"):
                for at, blocks in self._equal_blocks(part, values):
                    blocks, gaps = self._skip_missing(blocks)
                    partial = reducer.partial(blocks).astype(target.dtype, copy=False)
                    with lock:
                        reducer.combine(target[at], partial, out=target[at])
                        if gaps is not None:
                            all_gaps[skipped][at] += gaps

        def finish() -> NDArray[Any]:
            counts = [
                np.array([at.stop - at.start for _, at in grid.split(axis)], np.int64)
                for grid, axis in zip(grids, inputs, strict=True)
            ]
            known = functools.reduce(np.multiply.outer, counts) - all_gaps
            with np.errstate(all="ignore"):
                return self._mark_missing(reducer.finish(state, np.maximum(known, 1)), known)

        async with self.engine.reserve_scratch(
            _STATE_BYTES * math.prod(spanned), self.base.depth + 1, context
        ):
            state = reducer.start(spanned)
            all_gaps = np.zeros(spanned if self._markers.size else (), np.int64)
            await for_each(read, tiles_of(self.base, inputs), CONCURRENT_TILES)
            return await self.engine.compute(finish, state.nbytes, context)

    def _equal_blocks(
        self, inputs: Region, values: NDArray[Any]
    ) -> Iterator[tuple[tuple[slice, ...], NDArray[Any]]]:
        """The parts of `values` whose blocks are all alike, each with where its outputs go."""
        runs = [blocks.runs(axis) for blocks, axis in zip(self._blocks, inputs, strict=True)]
        for choice in itertools.product(*runs):
            shape = []
            for positions, outputs in choice:
                count = outputs.stop - outputs.start
                shape += [count, (positions.stop - positions.start) // count]
            part = values[tuple(positions for positions, _ in choice)].view(self._reducer.dtype)
            yield tuple(outputs for _, outputs in choice), part.reshape(shape)


def downsample(array: Array, factors: Sequence[int], method: str) -> Array:
    if method == "stride":
        picks = [
            Pick(number, range(-axis.origin % factor, axis.size, factor), -(-axis.origin // factor))
            for number, (axis, factor) in enumerate(zip(array.axes, factors, strict=True))
        ]
        return reindex(array, picks, {})
    if kind_of(array.dtype) not in REDUCERS[method].kinds:
        raise BadRequest(f"{method} is not defined for {array.dtype}; stride is")
    if all(factor == 1 for factor in factors):
        return array
    return Downsampled(array, factors, method)


async def downsample_view(array: Array, arguments: str) -> Array:
    items = split_arguments(arguments) if arguments else []
    default = "mode" if array.is_segmentation else "mean"  # A mean of labels is another label.
    method = items.pop() if items and items[-1].isalpha() else default
    if method not in _METHODS:
        raise BadRequest(f"{brief(method)} is no method; use one of {', '.join(_METHODS)}")
    factors = [parse_integer(item, "a factor") for item in items]
    if len(factors) != len(array.shape):
        raise BadRequest(f"{len(factors)} factors for an array of {len(array.shape)} axes")
    if not all(0 < factor <= limits.FILE_BYTES for factor in factors):
        raise BadRequest("each factor must be at least 1, and below 2^63")
    return downsample(array, factors, method)


DOWNSAMPLE = Verb("downsample", Array, "downsample=2,2,1[,METHOD]", downsample_view)
