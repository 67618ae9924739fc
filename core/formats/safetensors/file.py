"""Recognising a safetensors file, and `data.safetensors`."""

import re
from functools import partial

from arrayfs.core.base.errors import BadRequest, naming
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.formats.common.flat import LENGTH_BYTES, Slot, frame_header, open_flat
from arrayfs.core.formats.common.flat_encoding import Container, encode_checkpoint
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.safetensors import header
from arrayfs.core.formats.safetensors.ranks import refuse_part
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.numeric.dtypes import kind_of

# A brace alone is too weak a sign: other formats have a checksum there.
_JSON_OBJECT = re.compile(rb'\s*\{\s*(\}\s*\Z|"[^\x00-\x1f]*?("\s*:|\Z))')
CONTAINER = Container("safetensors", header.holds, header.write_header)
encode = partial(encode_checkpoint, CONTAINER)


async def read(folder: Folder, file: File) -> Checkpoint:
    checkpoint = await read_stored(folder, file)
    metadata = (await checkpoint.manifest()).metadata
    with naming(file.name):
        refuse_part(file.name, metadata)
    return checkpoint


async def read_stored(folder: Folder, file: File) -> Checkpoint:
    """Its tensors as they are stored, even if they are parts of larger ones."""
    return await open_flat(folder.engine, file, CONTAINER.name, header.parse_header)


async def open_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    head = await read_head(file)
    length = int.from_bytes(head[:LENGTH_BYTES], "little")
    claims = 2 <= length < 1 << 40 and _JSON_OBJECT.match(head[LENGTH_BYTES:][:length])
    return await read(folder, file) if claims else None


async def guess_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    return await read(folder, file) if name.lower().endswith(".safetensors") else None


async def encode_array(array: Array) -> File:
    """One tensor, called `data`."""
    dtype = array.dtype.name
    if not header.holds(dtype, False):
        mend = {"c": "complex64", "f": "float32", "i": "int8", "u": "uint8"}.get(
            kind_of(array.dtype)
        )
        hint = f"use cast={mend or 'int64'}" if mend or array.dtype.kind in "Mm" else "use data.npy"
        raise BadRequest(f"{array.name}: safetensors has no {array.dtype}; {hint}")
    data = ArrayFile(array)
    text = header.write_header({}, [Slot("data", dtype, array.shape, 0, data.size)])
    return JoinedFile(array.name, [BytesFile(array.name, frame_header(text)), data])
