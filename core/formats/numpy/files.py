"""NumPy's `.npy` and `.npz`, read by range. Pickled objects are refused, never loaded."""

import ast
import re
import struct
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.base.limits import KiB, MiB, human_size
from arrayfs.core.codecs.metadata import expect_shape
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.io.source import EXACT, FetchHint
from arrayfs.core.io.zip import MAGIC as ZIP_MAGIC
from arrayfs.core.io.zip import ZipArchive, open_zip
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Content, FileFormat, Item, Member
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.numeric.dtypes import DType
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.runtime.engine import Engine

_MAGIC = b"\x93NUMPY"
_NPY, _NPZ = ".npy", ".npz"
_PREFIX_BYTES = 12
_PARSED_GROWTH = 100
_PYTHON2_LONG = re.compile(r"(?<=[0-9])L(?=[,)])")
_FIRST_ZIP_NAME = struct.Struct("<26xH2x")
_CHECKED_BYTES = 1 * MiB


async def _open_by_content(folder: Folder, name: str, file: File) -> Content | None:
    head = bytes(await file.read_at(0, 4 * KiB))
    if head.startswith(_MAGIC):
        return await _open_array(folder.engine, file.name, "npy", file)
    return await _open_npz(folder.engine, file) if _first_member_is_an_array(head) else None


async def _open_by_name(folder: Folder, name: str, file: File) -> Content | None:
    if name.lower().endswith(_NPY):
        return await _open_array(folder.engine, file.name, "npy", file)
    return await _open_npz(folder.engine, file) if name.lower().endswith(_NPZ) else None


async def _open_array(engine: Engine, name: str, format: str, file: File) -> Array:
    prefix = bytes(await file.read_at(0, _PREFIX_BYTES))
    with naming(name):
        where, encoding = locate_header(prefix, file.size)
    header = await file.read_at(where.start, len(where))
    with naming(name):
        parse = partial(parse_header, header, encoding)
        layout = await engine.compute(parse, _PARSED_GROWTH * len(header))
    return StridedArray(engine, name, format, file, layout, offset=where.stop)


def locate_header(prefix: bytes, file_size: int) -> tuple[range, str]:
    if not prefix.startswith(_MAGIC):
        raise Damaged("it does not start as a .npy file does" if prefix else "it is empty")
    if len(prefix) < _PREFIX_BYTES:
        raise Damaged("truncated: it ends within its header")
    version = prefix[6]
    if version not in (1, 2, 3):
        raise Damaged(f"version {version} of the .npy format is not one that arrayfs knows")
    start = 10 if version == 1 else 12
    size = int.from_bytes(prefix[8:start], "little")
    if start + size > file_size:
        raise Damaged("truncated: it ends within its header")
    if size > limits.NPY_HEADER_BYTES:
        raise TooLarge(
            f"its header of {human_size(size)} is over the limit of "
            f"{human_size(limits.NPY_HEADER_BYTES)}"
        )
    return range(start, start + size), "utf-8" if version == 3 else "latin-1"


def parse_header(data: Bytes, encoding: str) -> Layout:
    try:
        header = _literal(str(data, encoding))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        raise Damaged(f"its header is not a plain dictionary: {brief(bytes(data))}") from error
    if not isinstance(header, dict) or header.keys() != {"descr", "fortran_order", "shape"}:
        raise Damaged(f"its header must hold descr, fortran_order and shape: {brief(bytes(data))}")
    if not isinstance(header["shape"], tuple) or not isinstance(header["fortran_order"], bool):
        raise Damaged(f"its header has a bad shape or fortran_order: {brief(bytes(data))}")
    shape = expect_shape(list(header["shape"]), "shape")
    order = range(len(shape))[:: -1 if header["fortran_order"] else 1]
    return Layout.dense(shape, _dtype(header["descr"]), order)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        return ast.literal_eval(_PYTHON2_LONG.sub("", text))


def _dtype(descr: Any) -> DType:
    try:
        dtype = np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, LookupError, SyntaxError, OverflowError) as error:
        raise Damaged(f"the dtype {brief(descr)} is not one that NumPy knows") from error
    if dtype.hasobject:
        raise Damaged("it holds pickled Python objects, and loading a pickle would run code")
    if dtype.subdtype or not dtype.itemsize:
        raise Damaged(f"the dtype {brief(descr)} is no type of element")
    if dtype.itemsize > limits.ELEMENT_BYTES:
        raise TooLarge(
            f"an element of {human_size(dtype.itemsize)} is over the limit of "
            f"{human_size(limits.ELEMENT_BYTES)}"
        )
    return dtype


async def _open_npz(engine: Engine, file: File) -> Content:
    archive = await open_zip(engine, file)
    # As in NumPy, a member that is called `a` wins over `a.npy`.
    paths = {stored.removesuffix(_NPY): stored for stored in archive.members}
    paths |= {stored: stored for stored in archive.members if not stored.endswith(_NPY)}
    return _NpzGroup(engine, file.name, archive, paths)


def _first_member_is_an_array(head: bytes) -> bool:
    """Looking at the first member costs no request, where the zip directory would."""
    if not head.startswith(ZIP_MAGIC) or len(head) < _FIRST_ZIP_NAME.size:
        return False
    (length,) = _FIRST_ZIP_NAME.unpack_from(head)
    return head[_FIRST_ZIP_NAME.size :][:length].endswith(_NPY.encode())


class _NpzGroup(Content):
    kind = "group"
    format = "npz"

    def __init__(
        self, engine: Engine, name: str, archive: ZipArchive, paths: Mapping[str, str]
    ) -> None:
        """`paths` gives the archive's name for each path under this group."""
        self.name = name
        self._engine = engine
        self._archive = archive
        self._leaves: dict[str, str] = {}
        self._groups: dict[str, dict[str, str]] = {}
        for path, stored in paths.items():
            first, slash, rest = path.partition("/")
            if slash and first not in paths:
                self._groups.setdefault(first, {})[rest] = stored
            else:
                self._leaves[path] = stored  # Under an array nothing can nest.

    async def describe(self) -> dict[str, Any]:
        return {"attributes": {}}

    async def member(self, name: str) -> "Item | None":
        if name in self._groups:
            return _NpzGroup(self._engine, self.name, self._archive, self._groups[name])
        if (stored := self._leaves.get(name)) is None:
            return None
        file = _Member(self._engine, self._archive, stored)
        if not stored.endswith(_NPY):
            return file
        return await _open_array(self._engine, file.name, self.format, file)

    async def members(self) -> AsyncGenerator[Member]:
        for name in self._groups:
            yield Member(name)
        for name, stored in self._leaves.items():
            is_array = stored.endswith(_NPY)
            yield Member(name, None if is_array else _Member(self._engine, self._archive, stored))


class _Member(File):
    """Opened at its first read. A small one is read whole, so that its CRC is checked."""

    def __init__(self, engine: Engine, archive: ZipArchive, stored: str) -> None:
        self.name = archive.locate(stored)
        self.size = archive.members[stored].file_size
        self._engine = engine
        self._archive = archive
        self._stored = stored
        self.id = archive.id_of(stored)
        self._file: File | None = None

    async def read(self, offset: int, size: int) -> Bytes:
        if self.size <= _CHECKED_BYTES:
            load = partial(self._archive.read, self._stored, limit=_CHECKED_BYTES)
            data: Bytes = await self._engine.cached(("member", *self.id), load, len)
            return memoryview(data)[offset : offset + size]
        return await (await self._opened()).read(offset, size)

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        if self.size <= _CHECKED_BYTES:
            return await super().read_ranges(ranges, context, hint)
        return await (await self._opened()).read_ranges(ranges, context, hint)

    async def _opened(self) -> File:
        self._file = self._file or await self._archive.open(self._stored)
        return self._file


NUMPY_FILE = FileFormat(_open_by_content)
NAMED_NUMPY_FILE = FileFormat(_open_by_name, (_NPY, _NPZ))
