from typing import Any

import numpy as np
from numpy.typing import NDArray

def copy_rows(target: NDArray[np.uint8], source: NDArray[np.uint8], /) -> None: ...
def widen_rows(target: NDArray[np.float32], source: NDArray[Any], signed: bool, /) -> None: ...
def decode_blosc(
    target: NDArray[np.uint8],
    frame: bytes | memoryview,
    size: int,
    first: int,
    strides: tuple[int, ...],
    decompressors: tuple[int, int],
    /,
) -> bool: ...
def read_tls(
    buffer: memoryview, descriptor: int, milliseconds: int, addresses: tuple[int, int, int, int], /
) -> tuple[int, bool]: ...
def sum_blocks(target: NDArray[Any], blocks: NDArray[Any], signed: bool, /) -> None: ...
def decode_labels(
    out: NDArray[Any], words: NDArray[np.uint32], axes: tuple[tuple[int, int, int, int], ...], /
) -> None: ...

# Buffers

LEAST_POOLED: int

def pool_allocate(size: int, /) -> memoryview: ...
def pool_usage() -> tuple[int, int]: ...
def pool_shrink(keep: int, /) -> None: ...
