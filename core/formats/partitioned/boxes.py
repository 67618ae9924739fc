"""Writing a process's boxes of a partitioned checkpoint."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.checksums import crc32c
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.formats.partitioned.checkpoint import box_chunks, box_document
from arrayfs.core.formats.partitioned.parts import LocalPart
from arrayfs.core.formats.partitioned.plan import Assignment
from arrayfs.core.io.folder import Folder
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import blocks
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.runtime.buffers import Bytes, bytes_of
from arrayfs.core.stores.backend import Condition

_CONCURRENT_WRITES = 64


async def write_boxes(
    held: Sequence[LocalPart], folder: Folder, assignments: Sequence[Assignment]
) -> None:
    writes = (
        write
        for assignment in assignments
        for write in _writes(
            folder.child(assignment.folder), held[assignment.held].values, assignment.chunks
        )
    )
    await for_each(lambda write: write(), writes, _CONCURRENT_WRITES)


def _writes(
    folder: Folder, values: NDArray[Any], largest: Sequence[int]
) -> Iterator[Callable[[], Awaitable[object]]]:
    chunks = box_chunks(values.shape, largest)
    document = dump_json(box_document(values.shape, values.dtype.name, chunks))
    yield partial(folder.write, "zarr.json", document, replaces=Condition.ANY)
    for where in blocks(values.shape, list(map(Grid, chunks))):
        name = ".".join(["c", *(str(r.start // n) for r, n in zip(where, chunks, strict=True))])
        yield partial(_write_chunk, folder, name, values[regions.as_index(where)], chunks)


async def _write_chunk(
    folder: Folder, name: str, values: NDArray[Any], chunks: Sequence[int]
) -> None:
    def encode() -> list[Bytes]:
        whole = values
        if values.shape != chunks:
            whole = np.zeros(chunks, values.dtype)
            whole[tuple(map(slice, values.shape))] = values
        data = bytes_of(np.ascontiguousarray(whole))
        return [data, crc32c(data).to_bytes(4, "little")]

    size = math.prod(chunks) * values.itemsize
    async with folder.engine.reserve_piece(size):
        await folder.write(name, await folder.engine.compute(encode, size), replaces=Condition.ANY)
