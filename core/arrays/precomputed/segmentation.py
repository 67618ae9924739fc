"""compressed_segmentation: each block of a chunk is a table of labels and packed indices into it.

All blocks of one bit width are unpacked at once, so NumPy does the work and releases the GIL.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.arrays.dtypes import DType
from arrayfs.core.cache.buffers import Bytes, allocate_array
from arrayfs.core.errors import Damaged

_WIDTHS = {0, 1, 2, 4, 8, 16, 32}


def decode(block: Sequence[int], data: Bytes, shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    *extent, channels = shape
    if len(data) % 4 or len(data) < 4 * channels:
        raise Damaged(f"truncated: {len(data)} bytes are not the words of a segmentation chunk")
    words = np.frombuffer(data, "<u4")
    out = allocate_array((channels, *extent), dtype)
    for channel, start in enumerate(words[:channels].tolist()):
        _decode_channel(words[start:], block, out[channel])
    return out.transpose(1, 2, 3, 0)


def _decode_channel(words: NDArray[np.uint32], block: Sequence[int], out: NDArray[Any]) -> None:
    grid = [-(-size // side) for size, side in zip(out.shape, block, strict=True)]
    count, label_words = math.prod(grid), out.itemsize // 4
    if len(words) < 2 * count:
        raise Damaged(f"truncated: it cannot hold the headers of {count} segmentation blocks")
    first, offsets = words[: 2 * count].reshape(count, 2).T
    indices = _unpack(words, first >> 24, offsets, math.prod(block))
    # A table starts at any word, so there is a label for each word, overlapping if they are wide.
    labels = np.ndarray(len(words) - label_words + 1, out.dtype, words, strides=(4,)).copy()
    places = np.multiply(
        indices, label_words, dtype=np.uint32 if indices.itemsize < 4 else np.int64
    )
    places += (first & 0xFFFFFF)[:, None]
    places = places.reshape(*grid[::-1], *block[::-1]).transpose(2, 5, 1, 4, 0, 3)
    padded = [cells * side for cells, side in zip(grid, block, strict=True)]
    places = places.reshape(padded)[tuple(map(slice, out.shape))]
    if places.max() >= len(labels):
        raise Damaged("truncated or damaged: a segmentation label lies past the chunk's end")
    labels.take(places, out=out, mode="clip")


def _unpack(
    words: NDArray[np.uint32], widths: NDArray[Any], offsets: NDArray[np.uint32], voxels: int
) -> NDArray[Any]:
    """The indices, a row for each block."""
    present = np.flatnonzero(np.bincount(widths)).tolist()
    if unknown := set(present) - _WIDTHS:
        raise Damaged(f"a segmentation block has indices of {min(unknown)} bits")
    indices = np.zeros((len(widths), voxels), f"u{max(1, present[-1] // 8)}")
    for width in filter(None, present):
        chosen, length = np.flatnonzero(widths == width), -(-width * voxels // 32)
        starts = offsets[chosen]
        if int(starts.max()) + length > len(words):
            raise Damaged("truncated or damaged: a segmentation block lies past the chunk's end")
        runs = np.ndarray((len(words) - length + 1, length), words.dtype, words, strides=(4, 4))
        packed = runs[starts].view(f"<u{max(1, width // 8)}")
        if width < 8:
            packed = _byte_table(width).take(packed).view(np.uint8)
        indices[chosen] = packed[:, :voxels]
    return indices


@cache
def _byte_table(width: int) -> NDArray[Any]:
    """For each byte, the indices that it holds: one a byte, together as one number."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, width) & (1 << width) - 1
    return fields.astype(np.uint8).view(f"u{8 // width}").ravel()
