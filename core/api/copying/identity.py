"""Telling whether a source is still the one that an interrupted copy was reading."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from arrayfs.core.base.errors import BadRequest, CannotList
from arrayfs.core.base.names import lies_in
from arrayfs.core.base.tasks import gather
from arrayfs.core.formats.common.stored_tensors import StoredBytes
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.object_file import ObjectFile
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import cell_region
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import bytes_of
from arrayfs.core.views.joined import Concatenated
from arrayfs.core.writing.objects import objects_under

_SAMPLE_ELEMENTS = 4096
_CONCURRENT_ARRAYS = 16


def stored_arrays(array: Array) -> Iterator[Array]:
    """What lies under all views."""
    if isinstance(array, View):
        yield from stored_arrays(array.base)
    elif isinstance(array, Concatenated):
        for part in array.parts:
            yield from stored_arrays(part)
    else:
        yield array


def check_apart(source: Array, destination: Folder) -> None:
    def place(name: str) -> str:
        path = name.removeprefix("file://")
        return os.path.realpath(path) if path.startswith("/") else name

    written = place(destination.locate())
    for read in {place(stored.name) for stored in stored_arrays(source)}:
        if lies_in(read, written) or lies_in(written, read):
            raise BadRequest(f"{destination.locate()}: the copy would overlap its source, {read}")


async def fingerprint(source: Array) -> str:
    """Of the metadata, of the stored objects' versions where those can be had, and of samples."""
    facts = [
        await source.describe(),
        await gather(_versions, list(stored_arrays(source)), _CONCURRENT_ARRAYS),
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for region in _samples(source):
        values = np.zeros(regions.shape_of(region), source.dtype)
        await source.read(region, values)
        digest.update(bytes_of(values))
    return digest.hexdigest()


async def _versions(stored: Array) -> str:
    digest = hashlib.sha256()
    if isinstance(stored, ChunkedArray) and isinstance(stored.storage, BucketFolder):
        with suppress(CannotList):
            for name, info in sorted((await objects_under(stored.storage)).items()):
                digest.update(ascii((name, info.size, info.generation)).encode())
    elif isinstance(stored, StridedArray):
        source = stored.source.file if isinstance(stored.source, StoredBytes) else stored.source
        if isinstance(source, ObjectFile):
            digest.update(ascii(source.info.generation).encode())
    return digest.hexdigest()


def _samples(source: Array) -> list[Region]:
    """A corner of the first, the middle and the last chunk."""
    if not all(source.shape):
        return []
    found = []
    for share in (0, 1, 2):
        cell = [axis.grid.cell((axis.size - 1) * share // 2) for axis in source.axes]
        region, room = list(cell_region(source.shape, source.grids, cell)), _SAMPLE_ELEMENTS
        for axis in reversed(range(len(region))):
            region[axis] = region[axis][:room]
            room //= len(region[axis])
        found.append(tuple(region))
    return list(dict.fromkeys(found))
