"""`data.nrrd`: the elements in C order behind a text header, which lists the fastest axis first."""

import math
import re

import numpy as np

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.encodings.pictures import ascii_unit, refuse_empty, wrong_type
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.array import Array, Axis
from arrayfs.core.model.content import Encoding
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.views.cast import cast

_NAME = "data.nrrd"
_MOST_AXES = 16
_WIDER = {"bool": "uint8", "float16": "float32"}
_FLOATS = {"float32": "float", "float64": "double"}
_UNQUOTABLE = re.compile(r'[^ -~]|["\\]|:(?=[= ])')  # Readers disagree on escapes.


def _quoted(text: str) -> str:
    return f'"{_UNQUOTABLE.sub("_", text[:255])}"'


def _header(array: Array) -> bytes:
    axes = array.axes[::-1] or (Axis(1, Grid(1)),)
    fields = {
        "type": [_FLOATS.get(array.dtype.name, array.dtype.name)],
        "dimension": [str(len(axes))],
        "sizes": [str(axis.size) for axis in axes],
    }
    spacings = [a.spacing if a.spacing and math.isfinite(a.spacing) else math.nan for a in axes]
    if not all(map(math.isnan, spacings)):
        fields["spacings"] = [f"{spacing:.15g}" for spacing in spacings]
    if any(axis.origin for axis in axes):
        steps = np.nan_to_num(spacings, nan=1)
        fields["axis mins"] = [f"{a.origin * n:.15g}" for a, n in zip(axes, steps, strict=True)]
    if any(axis.unit for axis in axes):
        fields["units"] = [_quoted(ascii_unit(axis.unit)) for axis in axes]
    if any(axis.label for axis in axes):
        fields["labels"] = [_quoted(axis.label) for axis in axes]
    fields |= {"endian": ["little"], "encoding": ["raw"]}
    lines = [f"{name}: {' '.join(values)}\n" for name, values in fields.items()]
    return "".join(["NRRD0004\n", *lines, "\n"]).encode()


async def encode_nrrd(array: Array) -> File:
    dtype = np.dtype(_WIDER.get(array.dtype.name) or widened(array.dtype))
    if dtype.kind not in "iu" and dtype.name not in _FLOATS:
        raise wrong_type(array, _NAME)
    refuse_empty(array, _NAME)
    if len(array.shape) > _MOST_AXES:
        mend = ",".join("0" * (len(array.shape) - _MOST_AXES))
        raise BadRequest(
            f"{array.name}: {_NAME} holds at most {_MOST_AXES} axes; "
            f"choose a part first, as with slice={mend}/{_NAME}"
        )
    array = cast(array, dtype)
    return JoinedFile(array.name, [BytesFile(array.name, _header(array)), ArrayFile(array)])


NRRD = Encoding(_NAME, Array, encode_nrrd)
