"""`data.npy`: NumPy's own file format."""

import numpy as np

from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import DType, widened
from arrayfs.core.views.cast import cast

_ALIGNMENT = 64


def npy_header(shape: tuple[int, ...], dtype: DType) -> bytes:
    """In the oldest version of the format that can hold it, which the most readers know."""
    descr = np.lib.format.dtype_to_descr(dtype)
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    body = text.encode()
    version = 3 if not text.isascii() else 2 if len(body) > 0xFFFF - _ALIGNMENT else 1
    width = 2 if version == 1 else 4
    body += b" " * (-(8 + width + len(body) + 1) % _ALIGNMENT) + b"\n"
    return b"\x93NUMPY" + bytes([version, 0]) + len(body).to_bytes(width, "little") + body


async def encode_npy(array: Array) -> File:
    array = cast(array, widened(array.dtype))
    header = BytesFile(array.name, npy_header(array.shape, array.dtype))
    return JoinedFile(array.name, [header, ArrayFile(array)])


NPY = Encoding("data.npy", Array, encode_npy, listed=True)
