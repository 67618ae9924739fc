"""Recognising a bintensors file, and `data.bt`."""

from contextlib import suppress
from functools import partial

from arrayfs.core.base import limits
from arrayfs.core.formats.bintensors import header
from arrayfs.core.formats.common.flat import LENGTH_BYTES, open_flat
from arrayfs.core.formats.common.flat_encoding import Container, encode_checkpoint
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.checkpoint import Checkpoint

CONTAINER = Container("bintensors", header.holds, header.write_header)
encode = partial(encode_checkpoint, CONTAINER)


async def read(folder: Folder, file: File) -> Checkpoint:
    return await open_flat(folder.engine, file, CONTAINER.name, header.parse_header)


async def open_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    """It has no magic number, so only a header that decodes makes the claim."""
    head = await read_head(file)
    length, start = int.from_bytes(head[:LENGTH_BYTES], "little"), head[LENGTH_BYTES:][:2]
    fits = 2 <= length <= min(limits.TENSOR_HEADER_BYTES, file.size - LENGTH_BYTES)
    if fits and start[0] <= 1 and start != b"\0\0":
        with suppress(header.NotBintensors):
            return await read(folder, file)
    return None


async def guess_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    return await read(folder, file) if name.lower().endswith(".bt") else None
