"""compressed_segmentation: each block of a chunk is a table of labels and packed indices into it.

All blocks of one bit width are unpacked at once, so NumPy does the work and releases the GIL.
Labels are many times wider than indices, so they are looked up last, once these are in order.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.arrays import regions
from arrayfs.core.arrays.regions import Region
from arrayfs.core.cache.buffers import Bytes, allocate_array
from arrayfs.core.errors import Damaged

_WIDTHS = {0, 1, 2, 4, 8, 16, 32}
_BAND_VOXELS = 32 * 1024  # With their labels, they stay in the processor's cache.


def decode_into(
    block: Sequence[int], data: Bytes, shape: Sequence[int], inside: Region, out: NDArray[Any]
) -> None:
    """Fill `out` with `inside` of a chunk of `shape`. Blocks outside it are not unpacked."""
    *extent, channels = shape
    if len(data) % 4 or len(data) < 4 * channels:
        raise Damaged(f"truncated: {len(data)} bytes are not the words of a segmentation chunk")
    words = np.frombuffer(data, "<u4")
    grid = [-(-size // side) for size, side in zip(extent, block, strict=True)]
    touched, within = [], []
    for wanted, side in zip(inside[:3], block, strict=True):
        touched.append(range(wanted[0] // side, wanted[-1] // side + 1))
        skipped = touched[-1].start * side
        within.append(range(wanted.start - skipped, wanted.stop - skipped, wanted.step))
    for position, channel in enumerate(inside[3]):
        own = words[words[channel] :]
        if len(own) < 2 * math.prod(grid):
            raise Damaged("truncated: it cannot hold the headers of its segmentation blocks")
        headers = own[: 2 * math.prod(grid)].reshape(*grid[::-1], 2).transpose(2, 1, 0, 3)
        places = _label_places(own, headers[regions.as_index(tuple(touched))], block, out.itemsize)
        # A table starts at any word, so each word starts a label, and wide ones overlap.
        count = len(own) - out.itemsize // 4 + 1
        labels = np.ndarray(count, out.dtype, own, strides=(4,)).copy()
        _look_up(labels, places, tuple(within), out[..., position])


def _label_places(
    words: NDArray[Any], headers: NDArray[Any], block: Sequence[int], label_bytes: int
) -> NDArray[Any]:
    """The word at which each voxel's label starts. Each axis is split into block and voxel."""
    first, offsets = headers.reshape(-1, 2).T
    tables, step = first & 0xFFFFFF, label_bytes // 4
    indices = _unpack(words, first >> 24, offsets, math.prod(block))
    if (tables + step * (indices.max(axis=1).astype(np.int64) + 1)).max() > len(words):
        raise Damaged("truncated or damaged: a segmentation label lies past the chunk's end")
    places = allocate_array(indices.shape, np.dtype("u2" if len(words) <= 1 << 16 else "u4"))
    np.multiply(indices, step, out=places, dtype=places.dtype, casting="unsafe")
    places += tables.astype(places.dtype)[:, None]
    return places.reshape(*headers.shape[:3], *block[::-1]).transpose(0, 5, 1, 4, 2, 3)


def _look_up(labels: NDArray[Any], places: NDArray[Any], within: Region, out: NDArray[Any]) -> None:
    side, layer = places.shape[1], places[0].size
    thickness = max(1, _BAND_VOXELS // layer)
    ordered = allocate_array((thickness, *places.shape[1:]), np.dtype(np.intp))
    shape = (thickness * side, math.prod(places.shape[2:4]), math.prod(places.shape[4:]))
    found = allocate_array((thickness * layer,), labels.dtype)
    for number, at in regions.Grid(thickness * side).split(within[0]):
        band = places[number * thickness :][:thickness]
        ordered[: len(band)] = band
        rows, skipped = within[0][at], number * thickness * side
        rows = range(rows.start - skipped, rows.stop - skipped, rows.step)
        wanted = ordered.reshape(shape)[regions.as_index((rows, *within[1:]))]
        # The places were checked, and with "raise" NumPy would make a copy.
        out[at] = labels.take(wanted, out=found[: wanted.size].reshape(wanted.shape), mode="clip")


def _unpack(
    words: NDArray[Any], widths: NDArray[Any], offsets: NDArray[Any], voxels: int
) -> NDArray[Any]:
    """The indices, a row for each block."""
    present = np.flatnonzero(np.bincount(widths)).tolist()
    if unknown := set(present) - _WIDTHS:
        raise Damaged(f"a segmentation block has indices of {min(unknown)} bits")
    indices = allocate_array((len(widths), voxels), np.dtype(f"u{max(1, present[-1] // 8)}"))
    for width in present:
        chosen, length = np.flatnonzero(widths == width), -(-width * voxels // 32)
        if not width:
            indices[chosen] = 0
            continue
        starts = offsets[chosen]
        if int(starts.max()) + length > len(words):
            raise Damaged("truncated or damaged: a segmentation block lies past the chunk's end")
        runs = np.ndarray((len(words) - length + 1, length), words.dtype, words, strides=(4, 4))
        packed = runs[starts].view(f"<u{max(1, width // 8)}")
        if width < 8:
            packed = _byte_table(width).take(packed, mode="clip").view(np.uint8)
        indices[chosen] = packed[:, :voxels]
    return indices


@cache
def _byte_table(width: int) -> NDArray[Any]:
    """For each byte, the indices that it holds: one a byte, together as one number."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, width) & (1 << width) - 1
    return fields.astype(np.uint8).view(f"u{8 // width}").ravel()
