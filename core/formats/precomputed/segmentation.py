"""compressed_segmentation: a chunk is the offset of each channel, then the channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import Damaged
from arrayfs.core.native import decode_labels
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes


def decode_into(
    block: Sequence[int], data: Bytes, shape: Sequence[int], inside: Region, out: NDArray[Any]
) -> None:
    """Fill `out` with `inside` of a chunk of `shape`. Blocks outside it are not looked at."""
    *extent, channels = shape
    if len(data) % 4 or len(data) < 4 * channels:
        raise Damaged(f"truncated: {len(data)} bytes are not the words of a segmentation chunk")
    words = np.frombuffer(data, "<u4")
    axes = tuple(
        (side, -(-size // side), wanted.start, wanted.step if len(wanted) > 1 else 1)
        for side, size, wanted in zip(block, extent, inside[:3], strict=True)
    )
    for position, channel in enumerate(inside[3]):
        try:
            decode_labels(out[..., position], words[words[channel] :], axes)
        except ValueError as error:
            raise Damaged(str(error)) from error
