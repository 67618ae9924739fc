"""`data.npy`: NumPy's own file format."""

from arrayfs.core.codecs.npy import npy_header
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.views.cast import cast


async def encode_npy(array: Array) -> File:
    array = cast(array, widened(array.dtype))
    header = BytesFile(array.name, npy_header(array.shape, array.dtype))
    return JoinedFile(array.name, [header, ArrayFile(array)])


NPY = Encoding("data.npy", Array, encode_npy, listed=True)
