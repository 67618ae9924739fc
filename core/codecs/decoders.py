"""Describing a chunk's codecs to the native decoder."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from arrayfs.core.codecs.specs import BYTESWAP, Pipeline
from arrayfs.core.native import Decoder, Step
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout

_MOST_SWAPS = 4096  # Only structures nested in large subarrays have more.


def make_decoder(
    arrangement: Literal["headed", "clipped", "labels"],
    shape: tuple[int, ...],
    stored: DType,
    steps: Sequence[Step],
    block: tuple[int, ...] = (),
) -> Decoder:
    """`core/native/codecs/decoder.h` explains the arrangements."""
    return Decoder(arrangement, stored.itemsize, shape, block, _some_swaps(stored), tuple(steps))


def dense_decoder(layout: Layout, pipeline: Pipeline) -> Decoder | None:
    """None if one of the codecs runs only in Python."""
    dtype = layout.dtype
    swaps = _some_swaps(dtype)
    steps: list[Step] = []
    for codec, limit in zip(pipeline.codecs, pipeline.limits, strict=True):
        if native := codec.transform.native:
            steps.append((*native, limit))
        elif codec.name == BYTESWAP and not (steps or swaps):
            swaps = ((0, dtype.itemsize, 1),)
        elif codec.name != "bitround":  # It rounds on the way in, so there is nothing to undo.
            return None
    if dtype.hasobject or len(swaps) > _MOST_SWAPS:
        return None
    return Decoder("dense", dtype.itemsize, layout.shape, layout.strides, swaps, tuple(steps[::-1]))


def _some_swaps(dtype: DType, offset: int = 0) -> tuple[tuple[int, int, int], ...]:
    return tuple(islice(_swaps(dtype, offset), _MOST_SWAPS + 1))


def _swaps(dtype: DType, offset: int) -> Iterator[tuple[int, int, int]]:
    """The offset, width and count of each run of big-endian numbers in an element."""
    base = dtype.base
    if base.fields is None:
        width = {"c": base.itemsize // 2, "U": 4}.get(base.kind, base.itemsize)
        if base.byteorder == ">" and dtype.itemsize:
            yield offset, width, dtype.itemsize // width
        return
    for name in base.names or ():
        field, at = base.fields[name][:2]
        if runs := _some_swaps(field, at):
            for start in range(offset, offset + dtype.itemsize, base.itemsize):
                yield from ((start + first, width, count) for first, width, count in runs)
