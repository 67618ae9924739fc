"""PyTorch's zip format: a pickle that describes tensors, and a member for each storage."""

import io
from functools import partial

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.pytorch.legacy import LEGACY_MAGIC, open_legacy
from arrayfs.core.formats.pytorch.pickles import parse_pickle
from arrayfs.core.formats.pytorch.storages import PARSED_GROWTH, Storages
from arrayfs.core.formats.zip.archive import MAGIC, ZipArchive, first_member, open_zip
from arrayfs.core.io.checked import CRC32
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.tensor import (
    Checksum,
)
from arrayfs.core.runtime.buffers import Bytes

_PICKLE = "data.pkl"
_DISTRIBUTED = (
    "a shard of torch.distributed.checkpoint, which is not supported; convert its folder with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch`"
)


def _find_root(archive: ZipArchive) -> str | None:
    """The folder, with its slash, that holds the pickle; None if this is another kind of zip."""
    for name in archive.members:
        folder, slash, leaf = name.rpartition("/")
        if leaf == _PICKLE and "/" not in folder:
            return folder + slash
    return None


async def _open_torch(archive: ZipArchive, root: str) -> Checkpoint:
    engine, file = archive.engine, archive.file
    # A zip's directory is at its end, so of several archives only the last would be seen.
    if archive.start:
        raise Damaged(f"{file.name}: it is several archives end to end, like {_DISTRIBUTED}")
    order = b"little"
    if root + "byteorder" in archive.members:
        order = bytes(await _read(archive, root + "byteorder"))
    if order not in (b"little", b"big"):
        raise Damaged(f"{file.name}: the byte order {brief(order)} is unknown")
    data = await _read(archive, root + _PICKLE)
    storages = _Storages(archive, root, order == b"big")

    def build() -> Checkpoint:
        checksums = [each for name in archive.members for each in _checksums(archive, name)]
        return storages.checkpoint(parse_pickle(io.BytesIO(data)), len(data), checksums)

    with naming(file.name):
        return await engine.compute(build, PARSED_GROWTH * len(data))


async def _read(archive: ZipArchive, name: str) -> Bytes:
    if _checksums(archive, name):
        return await archive.read(name, limit=limits.TENSOR_HEADER_BYTES)
    if (size := archive.members[name].file_size) > limits.TENSOR_HEADER_BYTES:
        raise TooLarge(f"{archive.locate(name)}: {size} bytes are over the limit of 100 MB")
    return await (await archive.open(name)).read_at(0, size)


def _checksums(archive: ZipArchive, name: str, of_data: bool = False) -> list[Checksum]:
    member = archive.members[name]
    if not member.CRC:  # PyTorch can be told not to compute it.
        return []
    opener = partial(archive.open, name)
    return [Checksum(archive.locate(name), CRC32, member.CRC, member.file_size, opener, of_data)]


class _Storages(Storages):
    def __init__(self, archive: ZipArchive, root: str, big_endian: bool) -> None:
        super().__init__(archive.engine, archive.file, big_endian)
        self._archive = archive
        self._folder = f"{root}data/"

    def size(self, key: str) -> int:
        if (member := self._folder + key) not in self._archive.members:
            raise Damaged(f"its storage {brief(member)} is missing from the archive")
        return self._archive.members[member].file_size

    async def open(self, key: str) -> File:
        return await self._archive.open(self._folder + key)

    def checksums(self, key: str, of_data: bool) -> list[Checksum]:
        return _checksums(self._archive, self._folder + key, of_data)


async def open_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    async def load() -> Checkpoint | None:
        if is_legacy:
            return await open_legacy(folder.engine, file)
        try:
            archive = await open_zip(folder.engine, file)
        except Damaged:
            if first_member(head).endswith(f"/{_PICKLE}".encode()):
                raise
            return None
        root = _find_root(archive)
        return None if root is None else await _open_torch(archive, root)

    if name.lower().endswith(".distcp"):
        raise Damaged(f"{file.name}: it is {_DISTRIBUTED}")
    is_legacy = LEGACY_MAGIC.match(head := await read_head(file))
    if not (is_legacy or head.startswith(MAGIC)):
        return None
    return await folder.engine.cached(
        ("pytorch", *file.id), load, lambda c: c.footprint if c else 0
    )


async def guess_file(folder: Folder, name: str, file: File) -> None:
    """Says why a file with one of PyTorch's names cannot be read."""
    if name.lower().endswith((".pt", ".pth", "pytorch_model.bin")):
        await open_zip(folder.engine, file)
        raise Damaged(f"{file.name}: this zip has no {_PICKLE}, so it is not PyTorch's")
