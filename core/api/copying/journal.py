"""The record of a copy under way, and the fingerprint that shows whether its source has changed.

The journal holds no progress: a chunk that exists is finished.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np

from arrayfs.core.base.errors import BadRequest, CannotList, Changed, Damaged, naming
from arrayfs.core.base.names import lies_in
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.metadata import dump_json, expect, expect_shape
from arrayfs.core.formats.common.stored_tensors import StoredBytes
from arrayfs.core.io.bucket import BucketFolder
from arrayfs.core.io.deleting import objects_under
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.io.object_file import ObjectFile
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import cell_region
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import bytes_of
from arrayfs.core.stores.backend import Condition
from arrayfs.core.views.joined import Concatenated

_VERSION = 1
_SAMPLE_ELEMENTS = 4096
_CONCURRENT_ARRAYS = 16


@dataclass(frozen=True)
class Journal:
    NAME = "arrayfs-copy.json"

    source: str
    fingerprint: str
    layout: str
    """A digest of the metadata that the copy will get."""
    stage_chunks: Sequence[int]
    """The chunks of the staging array, or () if the copy has none."""
    token: str = field(default_factory=lambda: secrets.token_hex(16))

    async def store(self, folder: Folder) -> None:
        document = dump_json({"version": _VERSION, **asdict(self)})
        await folder.write(self.NAME, document, replaces=Condition.ABSENT)

    async def check_current(self, folder: Folder) -> None:
        found = await read_journal(folder)
        if found is None or found.token != self.token:
            raise Changed(
                f"{folder.locate()}: this copy's {self.NAME} is not there; another copy has taken "
                "over, or this is another machine's folder"
            )


async def read_journal(folder: Folder) -> Journal | None:
    if (document := await read_json(folder.fresh(), Journal.NAME)) is None:
        return None
    with naming(folder.locate(Journal.NAME)):
        if (version := expect(document.get("version"), int, "version")) != _VERSION:
            raise Damaged(f"it has version {version}, and this arrayfs knows {_VERSION}")
        source, fingerprint, layout, token = (
            expect(document.get(key), str, key)
            for key in ("source", "fingerprint", "layout", "token")
        )
        chunks = expect_shape(document.get("stage_chunks"), "stage_chunks", least=1)
    return Journal(source, fingerprint, layout, chunks, token)


def stored_arrays(array: Array) -> Iterator[Array]:
    """The arrays that lie under all views and concatenations."""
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
    """A digest of the metadata, of the objects' versions if they can be listed, and of samples."""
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
