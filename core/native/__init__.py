"""The parts of arrayfs that are written in C. Whatever takes long lets go of the GIL."""

from typing import TypeAlias

try:
    from arrayfs.core.native._native import (
        Decoder,
        Delivery,
        compress_blosc,
        compress_rows,
        compress_zstd,
        crc32c,
        new_cast,
        new_copy,
        new_reduction,
        read_block_header,
        undo_step,
    )
except ModuleNotFoundError as error:
    raise ImportError("arrayfs is not built: run scripts/setup, or pip install") from error

__all__ = [
    "Decoder",
    "Delivery",
    "Step",
    "compress_blosc",
    "compress_rows",
    "compress_zstd",
    "crc32c",
    "new_cast",
    "new_copy",
    "new_reduction",
    "read_block_header",
    "undo_step",
]

Step: TypeAlias = tuple[str, int, int]
"""A codec's name, its option (see `codecs/steps.h`), and the most bytes that it may decode to."""
