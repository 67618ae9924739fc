from typing import Any, final

from numpy.typing import NDArray

# Codecs

@final
class Delivery:
    def deliver(self, values: NDArray[Any], out: NDArray[Any], /) -> None: ...

def new_copy(itemsize: int, /) -> Delivery: ...
def new_cast(source: str, target: str, /) -> Delivery | None: ...
def new_reduction(dtype: str, factors: tuple[int, ...], method: str, /) -> Delivery | None: ...

@final
class Decoder:
    def __new__(
        cls,
        arrangement: str,
        itemsize: int,
        shape: tuple[int, ...],
        strides_or_block: tuple[int, ...],
        swaps: tuple[tuple[int, int, int], ...],
        steps: tuple[tuple[str, int, int], ...],
        /,
    ) -> Decoder: ...
    def decode(
        self, stored: bytes | memoryview, extent: tuple[int, ...], /
    ) -> tuple[memoryview, tuple[int, ...], tuple[int, ...]]: ...  # With shape and strides.
    def decode_into(
        self,
        stored: bytes | memoryview,
        extent: tuple[int, ...],
        wanted: tuple[tuple[int, int, int], ...],  # Start, count and step.
        delivery: Delivery,
        out: NDArray[Any],
        offset: int = ...,  # If given, `stored` is the part of a plain chunk from that byte on.
        /,
    ) -> None: ...

def undo_step(step: tuple[str, int, int], stored: bytes | memoryview, /) -> memoryview: ...
def crc32c(data: bytes | memoryview, previous: int = 0, /) -> int: ...
def read_block_header(
    stored: bytes | memoryview, block_size: tuple[int, ...], /
) -> tuple[tuple[int, ...], int]: ...  # The block's own shape, and where its values start.
def read_tls(
    buffer: memoryview, descriptor: int, milliseconds: int, addresses: tuple[int, int, int, int], /
) -> tuple[int, bool]: ...

# Buffers

LEAST_POOLED: int

def pool_allocate(size: int, /) -> memoryview: ...
def pool_usage() -> tuple[int, int]: ...
def pool_shrink(keep: int, /) -> None: ...
