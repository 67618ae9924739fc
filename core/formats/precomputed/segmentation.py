"""Writing compressed_segmentation: the offset of each channel, then the channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import TooLarge
from arrayfs.core.runtime.buffers import Bytes, bytes_of

_WIDTHS = np.array([0, 1, 2, 4, 8, 16, 32])
_TABLE_OFFSET_BITS = 24


def encode(chunk: NDArray[Any], block: Sequence[int]) -> Bytes:
    """`chunk` has the axes x, y, z and channel. NumPy works on all of its blocks at once."""
    channels = [_encode_channel(chunk[..., number], block) for number in range(chunk.shape[3])]
    starts = np.cumsum([len(channels), *map(len, channels[:-1])]).astype("<u4")
    return bytes_of(np.concatenate([starts, *channels]))


def _encode_channel(labels: NDArray[Any], block: Sequence[int]) -> NDArray[Any]:
    """The headers, then the tables, whose offsets have the fewest bits, then the indices."""
    rows = _block_rows(labels, block)
    order = rows.argsort(axis=1, kind="stable")
    ordered = np.take_along_axis(rows, order, axis=1)
    is_new = np.ones(rows.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    ranks = is_new.cumsum(axis=1, dtype=np.uint32) - np.uint32(1)
    indices = np.empty_like(ranks)
    np.put_along_axis(indices, order, ranks, axis=1)
    counts = ranks[:, -1].astype(np.int64) + 1
    tables, table_offsets = _shared_tables(ordered[is_new], counts, 2 * len(rows))

    widths = _WIDTHS[np.searchsorted(1 << _WIDTHS, counts)]
    lengths = -(-widths * rows.shape[1] // 32)
    offsets = lengths.cumsum() - lengths
    packed = np.zeros(lengths.sum(), "<u4")
    for width in np.unique(widths[widths > 0]).tolist():
        chosen = widths == width
        words = _pack(indices[chosen], width)
        packed[offsets[chosen, None] + np.arange(words.shape[1])] = words
    first = table_offsets | widths << _TABLE_OFFSET_BITS
    headers = np.stack([first, offsets + 2 * len(rows) + len(tables)], axis=1)
    return np.concatenate([headers.astype("<u4").ravel(), tables, packed])


def _block_rows(labels: NDArray[Any], block: Sequence[int]) -> NDArray[Any]:
    """A row for each block, x fastest in both. Padding repeats a label, so it adds none."""
    padding = [(0, -size % side) for size, side in zip(labels.shape, block, strict=True)]
    padded = np.pad(labels, padding, "edge") if any(after for _, after in padding) else labels
    split = [
        n for size, side in zip(padded.shape, block, strict=True) for n in (size // side, side)
    ]
    return padded.reshape(split).transpose(4, 2, 0, 5, 3, 1).reshape(-1, math.prod(block))


def _shared_tables(
    labels: NDArray[Any], counts: NDArray[Any], start: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The words of the distinct tables, to lie at `start`, and the offset of each block's."""
    data, ends = labels.tobytes(), (counts.cumsum() * labels.itemsize).tolist()
    places: dict[bytes, int] = {}
    offsets = []
    for low, high in zip([0, *ends], ends, strict=False):
        offsets.append(places.setdefault(data[low:high], start))
        if offsets[-1] == start:
            start += (high - low) // 4
    if max(offsets) >> _TABLE_OFFSET_BITS:
        raise TooLarge("a chunk has too many labels for compressed_segmentation; use smaller ones")
    return np.frombuffer(b"".join(places), "<u4"), np.array(offsets)


def _pack(indices: NDArray[Any], width: int) -> NDArray[Any]:
    per_word = 32 // width
    padded = np.pad(indices, [(0, 0), (0, -indices.shape[1] % per_word)])
    fields = padded.reshape(len(indices), -1, per_word) << np.arange(0, 32, width, dtype="u4")
    words: NDArray[Any] = np.bitwise_or.reduce(fields, axis=2)
    return words
