"""NumPy's `.npy` and `.npz`, read by range. Pickled objects are refused, never loaded."""

from functools import partial

from arrayfs.core.base.errors import naming
from arrayfs.core.codecs.npy import NPY_MAGIC, PREFIX_BYTES, locate_header, parse_header
from arrayfs.core.formats.common.sniffing import read_head
from arrayfs.core.formats.zip.archive import first_member, open_zip
from arrayfs.core.formats.zip.group import ZipGroup
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Content
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.runtime.engine import Engine

_NPY, _NPZ = ".npy", ".npz"
_PARSED_GROWTH = 100


async def open_file(folder: Folder, name: str, file: File) -> Content | None:
    head = await read_head(file)
    if head.startswith(NPY_MAGIC):
        return await _open_array(folder.engine, "npy", file)
    is_npz = first_member(head).endswith(_NPY.encode())
    return await _open_npz(folder.engine, file) if is_npz else None


async def guess_file(folder: Folder, name: str, file: File) -> Content | None:
    if name.lower().endswith(_NPY):
        return await _open_array(folder.engine, "npy", file)
    return await _open_npz(folder.engine, file) if name.lower().endswith(_NPZ) else None


async def _open_array(engine: Engine, format: str, file: File) -> Array:
    prefix = bytes(await file.read_at(0, PREFIX_BYTES))
    with naming(file.name):
        where, encoding = locate_header(prefix, file.size)
    header = await file.read_at(where.start, len(where))
    with naming(file.name):
        parse = partial(parse_header, header, encoding)
        layout = await engine.compute(parse, _PARSED_GROWTH * len(header))
    return StridedArray(engine, file.name, format, file, layout, offset=where.stop)


async def _open_npz(engine: Engine, file: File) -> Content:
    archive = await open_zip(engine, file)
    # As in NumPy, a member that is called `a` wins over `a.npy`.
    paths = {stored.removesuffix(_NPY): stored for stored in archive.members}
    paths |= {stored: stored for stored in archive.members if not stored.endswith(_NPY)}
    return _NpzGroup("npz", archive, paths)


class _NpzGroup(ZipGroup):
    def is_decoded(self, stored: str) -> bool:
        return stored.endswith(_NPY)

    async def decode(self, file: File) -> Content:
        return await _open_array(self.engine, self.format, file)
