"""`stream.tar` and `data.tar`: WebDataset's layout, in which a record is neighbouring files."""

import functools
import itertools
import tarfile
from collections.abc import Sequence

from arrayfs.core.base import limits, names
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.encodings.record_streams import Encoder, encodings_of
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import named, padded
from arrayfs.core.runtime.buffers import Bytes

_BLOCK = 512
_MTIME = 946684800  # Fixed, so that the bytes are reproducible. GNU tar warns of 0.
_IN_MEMORY_BYTES = 16 * limits.MiB


def _library_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mtime = size, _MTIME
    return member.tobuf(tarfile.PAX_FORMAT)


_BLANK = _library_header("", 0)
_BLANK_SUM = sum(_BLANK[:124]) + sum(_BLANK[136:148]) + sum(b" " * 8) + sum(_BLANK[156:])


def header(name: str, size: int) -> bytes:
    """The usual case is filled in here, which is ten times as fast as `tarfile`."""
    if len(name) > 100 or size >= 8**11 or not name.isascii():
        return _library_header(name, size)
    text, length = name.encode(), b"%011o\0" % size
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(text) + sum(length))
    return b"".join(
        (text, _BLANK[len(text) : 124], length, _BLANK[136:148], checksum, _BLANK[156:])
    )


@functools.lru_cache(4096)
def _flat(key: str) -> str:
    """The key as a file name, short enough to leave room for the numbers and the extension."""
    flat = names.escape(key, ())
    if len(flat.encode()) <= limits.NAME_BYTES - 40:
        return flat
    return flat[:48] + names.escape(key.ljust(limits.NAME_BYTES + 1), ())[-18:]


class Tar(Encoder):
    suffix = "tar"
    trailer = bytes(2 * _BLOCK)

    def to_load(self, record: Record) -> Sequence[Value]:
        room = min(_IN_MEMORY_BYTES, self.records.engine.budget // 16)
        if sum(len(value.span) for value in record.values) <= room:
            return record.values
        return self.to_load_for_size(record)

    def to_load_for_size(self, record: Record) -> Sequence[Value]:
        return [value for value in record.values if not value.is_verbatim]

    def encode(self, records: list[Record]) -> File:
        name, length = self.records.name, self.records.dataset.length
        files: list[File] = []
        parts: list[Bytes] = []
        for record in records:
            stem = padded(record.number, length)
            for key, group in itertools.groupby(record.values, lambda value: value.key):
                values, run = list(group), None
                for value in values:
                    item = "" if value.item is None else f".{value.item}"
                    member = f"{stem}.{_flat(key)}{item}.{value.type.extension}"
                    if value.data is None:
                        size, run = len(value.span), run or _Run(values)
                        files += (
                            BytesFile(name, b"".join([*parts, header(member, size)])),
                            run(value),
                        )
                        parts = []
                    else:
                        try:
                            shown = value.type.show_in_parts(value.data)
                        except (Damaged, TooLarge) as error:
                            raise named(error, record, value) from error
                        parts += header(member, size := sum(map(len, shown))), *shown
                    parts.append(bytes(-size % _BLOCK))
        last = BytesFile(name, b"".join(parts))
        return JoinedFile(name, [*files, last]) if files else last


class _Run:
    """Gives the files of unloaded values. Values that lie end to end share one read-ahead."""

    def __init__(self, values: Sequence[Value]) -> None:
        first, self._start = values[0], values[0].span.start
        joined = all(
            one.source is other.source and one.span.stop == other.span.start
            for one, other in itertools.pairwise(values)
        )
        self._whole = first.source.section(self._start, values[-1].span.stop) if joined else None

    def __call__(self, value: Value) -> File:
        if self._whole is None:
            return value.source.section(value.span.start, value.span.stop)
        return _Part(self._whole, value.span.start - self._start, len(value.span))


class _Part(File):
    def __init__(self, whole: File, start: int, size: int) -> None:
        self.name = whole.name
        self.size = size
        self._whole = whole
        self._start = start

    async def read(self, offset: int, size: int) -> Bytes:
        return await self._whole.read(self._start + offset, min(size, self.size - offset))

    async def open(self) -> File:
        await self._whole.open()
        return self

    def close(self) -> None:
        self._whole.close()


TAR_ENCODINGS = encodings_of(Tar)
