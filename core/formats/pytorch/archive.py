"""PyTorch's zip format: a pickle that describes tensors, and a member for each storage."""

import io
from functools import partial
from typing import Any

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.formats.common.parsing import Stage, reserve_header
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.pytorch.legacy import LEGACY_MAGIC, read_legacy
from arrayfs.core.formats.pytorch.pickles import Object, Persistent, parse_pickle
from arrayfs.core.formats.pytorch.storages import PARSED_GROWTH, Storages
from arrayfs.core.formats.zip.archive import MAGIC, ZipArchive, first_member, open_zip
from arrayfs.core.io.checked import CRC32
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest
from arrayfs.core.model.tensor import (
    Checksum,
)
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

_PICKLE = "data.pkl"
_CONSTANTS = "constants.pkl"  # TorchScript's tensors that are neither parameters nor buffers.
_CONSTANT_FOLDER = "constants/"
_END_RECORD_BYTES = 22
_DISTRIBUTED = (
    "a shard of torch.distributed.checkpoint, which is not supported; convert its folder with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch`"
)


class _OtherZip(Exception):
    """The archive is not PyTorch's."""


def _find_root(archive: ZipArchive) -> str | None:
    """The folder, with its slash, that holds the pickle; None if this is another kind of zip."""
    for name in archive.members:
        folder, slash, leaf = name.rpartition("/")
        if leaf == _PICKLE and "/" not in folder:
            return folder + slash
    return None


async def _read_manifest(archive: ZipArchive, root: str) -> Manifest:
    engine, file = archive.engine, archive.file
    # A zip's directory is at its end, so of several archives only the last would be seen.
    if archive.start:
        raise Damaged(f"{file.name}: it is several archives end to end, like {_DISTRIBUTED}")
    order = b"little"
    if root + "byteorder" in archive.members:
        order = bytes(await _read(archive, root + "byteorder"))
    if order not in (b"little", b"big"):
        raise Damaged(f"{file.name}: the byte order {brief(order)} is unknown")
    storages = _Storages(archive, root, order == b"big")
    names = [name for name in (root + _PICKLE, root + _CONSTANTS) if name in archive.members]
    size = sum(archive.members[name].file_size for name in names)

    def build(data: Bytes, constants: Bytes | None = None) -> Manifest:
        checksums = [each for name in archive.members for each in _checksums(archive, name)]
        saved = parse_pickle(io.BytesIO(data))
        if constants is not None:
            saved = Object(pairs=_parse_constants(constants), state=saved)
        return storages.manifest(saved, size, checksums)

    async with reserve_header(engine, PARSED_GROWTH * size, Stage.ARCHIVE_MEMBER):
        pickles = [await _read(archive, name) for name in names]
        with naming(file.name):
            return await engine.compute(partial(build, *pickles), PARSED_GROWTH * size)


def _parse_constants(data: Bytes) -> list[tuple[str, Any]]:
    """Each under the name by which the model's code knows it."""
    references = list[Persistent]()
    constants = parse_pickle(io.BytesIO(data), references)
    if not isinstance(constants, tuple):
        raise Damaged(f"its {_CONSTANTS} holds no tuple")
    for reference in references:
        match reference.id:
            case (tag, kind, str(key), *rest):
                reference.id = (tag, kind, _CONSTANT_FOLDER + key, *rest)
    return [(f"CONSTANTS.c{at}", value) for at, value in enumerate(constants)]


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
        self._root = root

    def _member(self, key: str) -> str:
        return self._root + (key if key.startswith(_CONSTANT_FOLDER) else f"data/{key}")

    def size(self, key: str) -> int:
        if (member := self._member(key)) not in self._archive.members:
            raise Damaged(f"its storage {brief(member)} is missing from the archive")
        return self._archive.members[member].file_size

    async def open(self, key: str) -> File:
        return await self._archive.open(self._member(key))

    def checksums(self, key: str, of_data: bool) -> list[Checksum]:
        return _checksums(self._archive, self._member(key), of_data)


async def _read_zip(engine: Engine, file: File, head: bytes) -> Manifest:
    is_claimed = first_member(head).endswith(f"/{_PICKLE}".encode())
    # PyTorch writes no comment, so the record with the directory's size is the last thing.
    end = await file.read_at(max(0, file.size - _END_RECORD_BYTES), _END_RECORD_BYTES)
    async with reserve_header(engine, PARSED_GROWTH * int.from_bytes(end[12:16], "little")):
        try:
            archive = await open_zip(engine, file)
        except Damaged:
            if is_claimed:
                raise
            raise _OtherZip from None
        if (root := _find_root(archive)) is None:
            raise _OtherZip
        return await _read_manifest(archive, root)


async def open_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    async def load() -> Manifest:
        return await (read_legacy(engine, file) if is_legacy else _read_zip(engine, file, head))

    engine = folder.engine
    if name.lower().endswith(".distcp"):
        raise Damaged(f"{file.name}: it is {_DISTRIBUTED}")
    is_legacy = LEGACY_MAGIC.match(head := await read_head(file))
    if not (is_legacy or head.startswith(MAGIC)):
        return None
    try:
        return await Checkpoint(engine, file.name, "pytorch", load, ("pytorch", *file.id)).checked()
    except _OtherZip:
        return None


async def guess_file(folder: Folder, name: str, file: File) -> None:
    """Says why a file with one of PyTorch's names cannot be read."""
    if name.lower().endswith((".pt", ".pth", "pytorch_model.bin")):
        await open_zip(folder.engine, file)
        raise Damaged(f"{file.name}: this zip has no {_PICKLE}, so it is not PyTorch's")
