from typing import Any

import numpy as np
from numpy.typing import NDArray

def copy_rows(target: NDArray[np.uint8], source: NDArray[np.uint8], /) -> None: ...
def sum_blocks(sums: NDArray[np.int32], blocks: NDArray[Any], signed: bool, /) -> None: ...
def decode_labels(
    out: NDArray[Any], words: NDArray[np.uint32], axes: tuple[tuple[int, int, int, int], ...], /
) -> None: ...
