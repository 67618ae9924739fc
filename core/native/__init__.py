"""The parts of arrayfs that are written in C. Whatever takes long lets go of the GIL."""

import ctypes
from typing import TypeAlias

try:
    from arrayfs.core.native._native import (
        Decoder,
        Delivery,
        crc32c,
        new_cast,
        new_copy,
        new_reduction,
        read_block_header,
        read_tls,
        undo_step,
    )
except ModuleNotFoundError as error:
    raise ImportError("arrayfs is not built: run scripts/setup, or pip install") from error

__all__ = [
    "Decoder",
    "Delivery",
    "Step",
    "address_in",
    "crc32c",
    "new_cast",
    "new_copy",
    "new_reduction",
    "read_block_header",
    "read_tls",
    "undo_step",
]

Step: TypeAlias = tuple[str, int, int]
"""A codec's name, its option (see `codecs/steps.h`), and the most bytes that it may decode to."""


def address_in(path: str, function: str) -> int:
    """For a loop that calls what a loaded library, or one that it links, has. 0 if it hides it."""
    return ctypes.cast(getattr(ctypes.CDLL(path), function, 0), ctypes.c_void_p).value or 0
