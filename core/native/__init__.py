"""The few loops that Python and NumPy cannot run fast enough, in C. Each lets go of the GIL."""

import ctypes

try:
    from arrayfs.core.native._native import (
        copy_rows,
        decode_blosc,
        decode_labels,
        read_tls,
        sum_blocks,
        widen_rows,
    )
except ModuleNotFoundError as error:
    raise ImportError("arrayfs is not built: run scripts/setup, or pip install") from error

__all__ = [
    "address_in",
    "copy_rows",
    "decode_blosc",
    "decode_labels",
    "read_tls",
    "sum_blocks",
    "widen_rows",
]


def address_in(path: str, function: str) -> int:
    """For a loop that calls what a loaded library, or one that it links, has. 0 if it hides it."""
    return ctypes.cast(getattr(ctypes.CDLL(path), function, 0), ctypes.c_void_p).value or 0
