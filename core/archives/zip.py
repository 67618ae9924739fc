"""A zip archive read by range: its directory first, then only the members that are asked for."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping

from arrayfs.core import limits
from arrayfs.core.archives.inflate import InflatedFile
from arrayfs.core.cache.buffers import Bytes
from arrayfs.core.engine import Engine
from arrayfs.core.errors import Damaged, TooLarge, brief, naming
from arrayfs.core.files.file import BytesFile, File
from arrayfs.core.limits import KiB, human_size

MAGIC = b"PK\3\4"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_TAIL_BYTES = 66 * KiB  # The closing records, behind the longest comment.
_SMALL_MEMBER_BYTES = 16 * KiB
_PARSED_GROWTH = 12
_ENCRYPTED = 0x1


class ZipArchive:
    """Its members are stored or deflated. `members` leaves out folders."""

    def __init__(self, engine: Engine, file: File, members: Mapping[str, zipfile.ZipInfo]) -> None:
        self.members = members
        self._engine = engine
        self._file = file

    def locate(self, name: str) -> str:
        return f"{self._file.name}, member {brief(name)}"

    async def open(self, name: str) -> File:
        """The member's content. A stored one is read by range, so its CRC is not checked."""
        member, subject = self._find(name), self.locate(name)
        if member.flag_bits & _ENCRYPTED:
            raise Damaged(f"{subject}: it is encrypted")
        stored = await self._stored(member, subject)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return InflatedFile(self._engine, subject, stored, member.file_size, member.CRC)
        if member.compress_type != zipfile.ZIP_STORED:
            raise Damaged(
                f"{subject}: compression method {member.compress_type} is not supported, "
                "only stored and deflated members are"
            )
        if member.file_size != stored.size:
            raise Damaged(f"{subject}: {stored.size} bytes are stored of {member.file_size}")
        return stored

    async def read(self, name: str, *, limit: int) -> Bytes:
        """A whole member, with its CRC checked. TooLarge, before fetching, past `limit` bytes."""
        member = self._find(name)
        if member.file_size > limit:
            raise TooLarge(
                f"{self.locate(name)}: its size, {human_size(member.file_size)}, is over the "
                f"limit of {human_size(limit)}"
            )
        data = await (await self.open(name)).read(0, member.file_size)
        if await self._engine.compute(lambda: zlib.crc32(data), len(data) // 8) != member.CRC:
            raise Damaged(f"{self.locate(name)}: its CRC-32 checksum does not match")
        return data

    def _find(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise Damaged(f"{self.locate(name)}: it is missing from the archive")
        return self.members[name]

    async def _stored(self, member: zipfile.ZipInfo, subject: str) -> File:
        """The local header has its own lengths: writers pad there to align the data."""
        file, start = self._file, member.header_offset
        if not 0 <= start <= file.size - _LOCAL_HEADER.size:
            raise Damaged(f"{subject}: its header lies outside the archive")
        header = await file.read_planned(start, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        if magic != MAGIC:
            raise Damaged(f"{subject}: there is no zip header at byte {start}")
        start += _LOCAL_HEADER.size + name_bytes + extra_bytes
        if start + member.compress_size > file.size:
            raise Damaged(f"{subject}: truncated: it reaches past the archive's end")
        if member.compress_size <= _SMALL_MEMBER_BYTES:  # It mostly came with its header.
            return BytesFile(file.name, bytes(await file.read_planned(start, member.compress_size)))
        return file.section(start, start + member.compress_size)


async def open_zip(engine: Engine, file: File) -> ZipArchive:
    """Raises Damaged if `file` is no zip archive."""
    start = max(0, file.size - _TAIL_BYTES)
    while True:
        if file.size - start > limits.ZIP_DIRECTORY_BYTES:
            raise TooLarge(
                f"{file.name}: its zip directory of {human_size(file.size - start)} is over the "
                f"limit of {human_size(limits.ZIP_DIRECTORY_BYTES)}"
            )
        tail = _Tail(await file.read_planned(start, file.size - start), start)
        try:
            with naming(file.name):
                members = await engine.compute(tail.members, _PARSED_GROWTH * (file.size - start))
            return ZipArchive(engine, file, members)
        except _NotFetched as missing:
            start = missing.offset


class _NotFetched(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


class _Tail(io.RawIOBase):
    """The end of a file, for `zipfile`, which cannot wait for a store."""

    def __init__(self, data: Bytes, start: int) -> None:
        self._data = memoryview(data)
        self._start = self._position = start

    def members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(self) as archive:
                found = archive.infolist()
        except (
            zipfile.BadZipFile,
            NotImplementedError,
            ValueError,
            OSError,
            struct.error,
        ) as error:
            raise Damaged(f"the zip directory is damaged or truncated: {error}") from error
        return {each.filename: each for each in found if not each.filename.endswith("/")}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._position, self._start + len(self._data))[whence]
        if offset < 0:
            raise OSError("it points before the start of the file")
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        if self._position < self._start:
            raise _NotFetched(self._position)
        data = self._data[self._position - self._start :][: None if size < 0 else size]
        self._position += len(data)
        return bytes(data)
