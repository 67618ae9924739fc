"""PyTorch's zip format: a pickle that describes tensors, and a member for each storage."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.common.stored_tensors import StoredBytes, stored_array
from arrayfs.core.formats.pytorch.pickles import Global, Object, Persistent, parse_pickle
from arrayfs.core.formats.pytorch.state_dict import StateDict
from arrayfs.core.formats.zip.archive import MAGIC, ZipArchive, first_member, open_zip
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.tensor import (
    Algorithm,
    Checksum,
    Flaw,
    Tensor,
    check_shape,
    flawed,
    item_bits,
)
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.views.elementwise import Elementwise

_PICKLE = "data.pkl"
_LEGACY_MAGIC = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")

_CRC32 = Algorithm("CRC-32", zlib.crc32)
_PARSED_GROWTH = 30
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}
_DTYPES = {
    *_STORAGES.values(),
    *("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
}
_DENSE = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


def _find_root(archive: ZipArchive) -> str | None:
    """The folder, with its slash, that holds the pickle; None if this is another kind of zip."""
    for name in archive.members:
        folder, slash, leaf = name.rpartition("/")
        if leaf == _PICKLE and "/" not in folder:
            return folder + slash
    return None


async def _open_torch(archive: ZipArchive, root: str) -> Checkpoint:
    engine, file = archive.engine, archive.file
    order = b"little"
    if root + "byteorder" in archive.members:
        order = bytes(await _read(archive, root + "byteorder"))
    if order not in (b"little", b"big"):
        raise Damaged(f"{file.name}: the byte order {brief(order)} is unknown")
    data = await _read(archive, root + _PICKLE)
    storages = _Storages(archive, root, order == b"big")

    def build() -> Checkpoint:
        tree = StateDict(parse_pickle(data), len(data))
        tensors = [storages.tensor(name, call) for name, call in tree.tensors.items()]
        checksums = [each for name in archive.members for each in _checksums(archive, name)]
        # transformers requires this metadata in a safetensors file that is converted from it.
        carried = {"format": "pt"}
        return Checkpoint(engine, file.name, "pytorch", tensors, tree.values, carried, checksums)

    with naming(file.name):
        return await engine.compute(build, _PARSED_GROWTH * len(data))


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
    return [Checksum(archive.locate(name), _CRC32, member.CRC, member.file_size, opener, of_data)]


@dataclasses.dataclass(frozen=True)
class _Storages:
    archive: ZipArchive
    root: str
    big_endian: bool

    def tensor(self, name: str, call: Object) -> Tensor:
        subject = f"{self.archive.file.name}, tensor {brief(name)}"
        if call.maker.name not in _DENSE:
            kind = call.maker.name.removeprefix("_rebuild_")[:40]
            reason = f"{subject}: it is a {kind}, not a plain array"
            return flawed(name, kind, (), Flaw.UNSUPPORTED, reason)
        with naming(f"tensor {brief(name)}"):
            match call.arguments:
                case (
                    Persistent(("storage", Global(_, kind), str(key), _, int(count))),
                    offset,
                    tuple(shape),
                    tuple(strides),
                    *rest,
                ) if len(shape) == len(strides) and _are_sizes((offset, count, *shape, *strides)):
                    pass
                case _:
                    raise Damaged("its storage, offset, shape or strides make no sense")
            shape = check_shape(name, shape)
            dtype = stored = _STORAGES.get(kind.removesuffix("Storage"), kind)
            if call.maker.name.endswith("v3"):
                if len(rest) < 3 or not isinstance(rest[2], Global):
                    raise Damaged("its dtype is missing")
                dtype = rest.pop(2).name
            if dtype not in _DTYPES or stored not in _DTYPES:
                reason = f"{subject}: the dtype {brief(dtype)} is not supported"
                return flawed(name, dtype[:40], shape, Flaw.UNSUPPORTED, reason)
            member, width = f"{self.root}data/{key}", item_bits(dtype) // 8
            size = self._size(member, count * item_bits(stored) // 8)
            last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            part = range(offset * width, (offset + last + 1) * width) if all(shape) else range(0)
            if part.stop > size:
                raise Damaged(f"it reaches byte {part.stop} of a storage of {size}")
        flags = [key for key, on in _flags(rest[2:]) if on and key in ("conj", "neg")]
        whole = part == range(size)
        of_data = whole and _is_c_order(shape, strides) and not (flags or self.big_endian)
        checksums = _checksums(self.archive, member, of_data)

        async def open_array() -> Array:
            engine, storage = self.archive.engine, await self.archive.open(member)
            file = StoredBytes(engine, storage, part, *checksums[:whole])
            array = stored_array(
                engine, subject, "pytorch", file, dtype, shape, strides, self.big_endian
            )
            return Elementwise(array, array.dtype, partial(_resolve, flags)) if flags else array

        return Tensor(name, dtype, shape, open_array, checksums=checksums)

    def _size(self, member: str, stated: int) -> int:
        if member not in self.archive.members:
            raise Damaged(f"its storage {brief(member)} is missing from the archive")
        size = self.archive.members[member].file_size
        if size < stated:
            raise Damaged(f"its storage {brief(member)} is truncated: {size} of {stated} bytes")
        return size


def _are_sizes(numbers: Sequence[Any]) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 59 for number in numbers)


def _is_c_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )


def _flags(arguments: Sequence[Any]) -> list[tuple[Any, Any]]:
    return arguments[0].pairs[:8] if arguments and isinstance(arguments[0], Object) else []


def _resolve(flags: Sequence[str], values: NDArray[Any], out: NDArray[Any]) -> None:
    """PyTorch conjugates and negates lazily, and saves the values from before."""
    out[...] = values
    if "conj" in flags and out.dtype.kind == "c":
        np.conjugate(out, out=out)
    if "neg" in flags and out.dtype.kind != "b":
        out[...] = -out


async def open_file(folder: Folder, name: str, file: File) -> Checkpoint | None:
    async def load() -> Checkpoint | None:
        try:
            archive = await open_zip(folder.engine, file)
        except Damaged:
            if first_member(head).endswith(f"/{_PICKLE}".encode()):
                raise
            return None
        root = _find_root(archive)
        return None if root is None else await _open_torch(archive, root)

    if (head := await read_head(file)).startswith(_LEGACY_MAGIC):
        raise Damaged(
            f"{file.name}: PyTorch's format from before 1.6, which is no zip, is not supported; "
            "load it and save it again"
        )
    if not head.startswith(MAGIC):
        return None
    return await folder.engine.cached(
        ("pytorch", *file.id), load, lambda c: c.footprint if c else 0
    )


async def guess_file(folder: Folder, name: str, file: File) -> None:
    """Says why a file with one of PyTorch's names cannot be read."""
    if name.lower().endswith((".pt", ".pth", "pytorch_model.bin")):
        await open_zip(folder.engine, file)
        raise Damaged(f"{file.name}: this zip has no {_PICKLE}, so it is not PyTorch's")
