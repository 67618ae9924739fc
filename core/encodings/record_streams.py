"""A whole view as one file: `stream.*`, made as it is read, and `data.*`, for any access."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, Denied, NotFound, TooLarge
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.io.file import BytesFile, File
from arrayfs.core.io.paged import PagedFile, Plan
from arrayfs.core.io.streams import Stream
from arrayfs.core.model.content import Encoding
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.scanner import Scanner
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.context import ReadContext

_PIECE_BYTES = 4 * MiB
_PAGE = 4096
_PLACEHOLDER_SIZE = 2 * _PAGE + 77
"""The stated size of a stream whose size is unknown. With 0, rsync would copy nothing and succeed.

No buffer has this length, or that of its three pages, so reads of them show that it is trusted."""


class Encoder(ABC):
    suffix: str
    trailer = b""

    def __init__(self, records: Records) -> None:
        self.records = records

    @abstractmethod
    def to_load(self, record: Record) -> Sequence[Value]:
        """The values that `encode` wants loaded."""

    def to_load_for_size(self, record: Record) -> Sequence[Value]:
        """The values that must be loaded to know the encoded size."""
        return self.to_load(record)

    def size_of(self, records: list[Record]) -> int:
        """The encoded size of `records`, which were loaded with `to_load_for_size`."""
        return self.encode(records).size

    @abstractmethod
    def encode(self, records: list[Record]) -> File:
        """The part of the file that holds `records`. It may be called in any thread."""


class Layout(NamedTuple):
    """The position of the first record of each batch, and its offset. The trailer comes last."""

    positions: list[int]
    offsets: list[int]
    size: int


async def _measure(encoder: Encoder, most_values: int, most_bytes: int, hasty: bool) -> Layout:
    """If `hasty`, it gives up as soon as the records so far suggest that a limit will be passed."""
    records = encoder.records

    def check(values: float, fetched: float) -> None:
        if values > most_values:
            excess = f"{most_values:,} values"
        elif fetched > most_bytes:
            excess = f"{human_size(most_bytes)} read to tell its size"
        else:
            return
        raise TooLarge(
            f"{records.name}: data.{encoder.suffix} would need more than the limit of {excess}; "
            f"read stream.{encoder.suffix}, or take a slice first"
        )

    def measure(batch: list[Record]) -> tuple[int, int]:
        return encoder.size_of(batch), sum(len(record.values) for record in batch)

    check(records.length, 0)
    positions, offsets, values, fetched = [0], [0], 0, 0
    with closing(Scanner(records, encoder.to_load_for_size, measure)) as scanner:
        while batch := await scanner.next():
            size, count = batch.unwrap()
            positions.append(batch.positions.stop)
            offsets.append(offsets[-1] + size)
            values, fetched = values + count, fetched + batch.stored
            scale = records.length / positions[-1] if hasty else 1
            check(values * scale, fetched * scale)
    return Layout(positions, offsets, offsets[-1] + len(encoder.trailer))


class StreamFile(File):
    is_stream = True

    def __init__(self, encoder: Encoder, layout: Layout | None) -> None:
        self.name = encoder.records.name
        self.has_size = layout is not None
        self.size = layout.size if layout else _PLACEHOLDER_SIZE
        self._encoder = encoder
        self._layout = layout
        self._was_paged = False

    def check_read(self, offset: int, size: int) -> None:
        """Refuse a reader who would stop at the placeholder size, and so get only a part."""
        # `sendfile` reads through the page cache, which then tries again for the first page.
        self._was_paged |= (offset, size) == (0, 3 * _PAGE)
        is_paged = self._was_paged and offset == 0 and size in (_PAGE, 3 * _PAGE)
        if not self.has_size and (is_paged or offset + size == _PLACEHOLDER_SIZE):
            raise BadRequest(
                f"{self.name}: the size of this stream is unknown, and a reader that trusts "
                f"it would get only a part; use cp or cat, or data.{self._encoder.suffix}"
            )

    @classmethod
    async def of(cls, encoder: Encoder) -> File:
        most = limits.SIZED_STREAM_VALUES, limits.SIZED_STREAM_BYTES
        try:
            return cls(encoder, await _measure(encoder, *most, hasty=True))
        except (TooLarge, Damaged, Denied, NotFound):  # The reader meets a fault at its record.
            return cls(encoder, None)

    async def open(self) -> File:
        return _OpenStream(self._encoder, self._layout, self.check_read)

    async def read(self, offset: int, size: int) -> Bytes:
        with closing(await self.open()) as stream:
            return await stream.read(offset, size)


class _OpenStream(File):
    """One reader's position. Without a layout, seeking reads what lies between, or restarts."""

    is_stream = True

    def __init__(
        self, encoder: Encoder, layout: Layout | None, check: Callable[[int, int], None]
    ) -> None:
        self.name = encoder.records.name
        self.size = layout.size if layout else 0
        self._check = check
        self._layout = layout
        self._encoder = encoder
        self._lock = trio.StrictFIFOLock()
        self._scanner: Scanner[File] | None = None
        self._piece: File = BytesFile(self.name, b"")
        self._start = 0
        """The offset of `_piece`."""
        self._position = 0
        """The position of the first record after `_piece`; past the length at the trailer."""

    async def read(self, offset: int, size: int) -> Bytes:
        async with self._lock:
            self._check(offset, size)
            self._seek(offset)
            parts: list[Bytes] = []
            stop = offset + size
            while offset < stop:
                try:
                    if offset >= self._start + self._piece.size:
                        if not await self._advance():
                            break
                        continue
                    parts.append(await self._piece.read(offset - self._start, stop - offset))
                except Exception:
                    # With a size, the kernel may take a short read for the end of the file.
                    if parts and not self._layout:
                        break  # The next read meets the error.
                    raise
                offset += len(parts[-1])
            return parts[0] if len(parts) == 1 else b"".join(parts)

    def _seek(self, offset: int) -> None:
        ahead = offset - self._start - self._piece.size
        if offset >= self._start and ahead <= _PIECE_BYTES:
            return
        if self._layout:
            number = bisect.bisect_right(self._layout.offsets, offset) - 1
            if offset < self._start or self._layout.positions[number] > self._position:
                self.close()
                self._start = self._layout.offsets[number]
                self._position = self._layout.positions[number]
        elif (ahead if offset >= self._start else offset) > limits.SKIPPED_BYTES:
            raise BadRequest(
                f"{self.name}: a stream cannot seek over more than "
                f"{human_size(limits.SKIPPED_BYTES)}; use slice= to begin at a later record"
            )
        elif offset < self._start:
            self.close()
            self._start = self._position = 0

    async def _advance(self) -> bool:
        encoder = self._encoder
        if self._position > encoder.records.length:
            return False
        self._scanner = self._scanner or Scanner(
            encoder.records, encoder.to_load, encoder.encode, self._position
        )
        try:
            batch = await self._scanner.next()
            file = batch.unwrap() if batch else BytesFile(self.name, encoder.trailer)
            piece = await file.open()
        except BaseException:
            self._stop_scanner()  # Another read tries again from this record.
            raise
        self._start += self._piece.size
        self._piece.close()
        self._piece = piece
        self._position = batch.positions.stop if batch else self._position + 1
        return True

    def _stop_scanner(self) -> None:
        if self._scanner:
            self._scanner.close()
            self._scanner = None

    def close(self) -> None:
        self._stop_scanner()
        self._piece.close()
        self._piece = BytesFile(self.name, b"")


class SizedFile(PagedFile):
    """A `data.*` file. It knows each batch's offset, and encodes a batch again when it is read."""

    derived = True

    def __init__(self, encoder: Encoder, layout: Layout) -> None:
        super().__init__(encoder.records.engine, encoder.records.name, layout.size)
        self._encoder = encoder
        self._positions = layout.positions
        self._offsets = [*layout.offsets, self.size]

    @classmethod
    async def of(cls, encoder: Encoder) -> File:
        most = limits.SIZED_VALUES, limits.SIZED_BYTES
        return cls(encoder, await _measure(encoder, *most, hasty=False))

    def plan(self, wanted: range, free: range, stream: Stream, share: int) -> Plan:
        number = bisect.bisect_right(self._offsets, wanted.start) - 1
        start, stop = self._offsets[number : number + 2]
        most = max(MiB, min(_PIECE_BYTES, self._engine.budget // 16))
        start += (wanted.start - start) // most * most
        return Plan(range(start, min(stop, start + most)))

    async def load(self, span: range, context: ReadContext) -> Bytes:
        parts = []
        while span:
            number = bisect.bisect_right(self._offsets, span.start) - 1
            start, stop = self._offsets[number : number + 2]
            file = await self._batch(number, stop - start, context)
            parts.append(await file.read(span.start - start, len(span)))
            span = span[stop - span.start :]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def _batch(self, number: int, size: int, context: ReadContext) -> File:
        if size <= _PIECE_BYTES:
            return await self._encode(number, context)
        # A large batch is cached, as several pieces need it. Its largest values stay unloaded.
        held = min(size, self._engine.budget // 8)
        key = ("batch", *self.id, number)
        return await self._engine.cached(key, lambda: self._encode(number, context), lambda _: held)

    async def _encode(self, number: int, context: ReadContext) -> File:
        encoder, view = self._encoder, self._encoder.records
        if number == len(self._positions) - 1:
            return BytesFile(self.name, encoder.trailer)
        bulk = context.streaming and view.suits_bulk(self.size / view.length)
        positions = range(*self._positions[number : number + 2])
        records = await view.read(positions, None, encoder.to_load, bulk=bulk, context=context)
        size = sum(len(value.data or b"") for record in records for value in record.values)
        return await self._engine.compute(lambda: encoder.encode(records), size, context)


def encodings_of(kind: type[Encoder]) -> list[Encoding[Records]]:
    return [
        Encoding(f"stream.{kind.suffix}", Records, lambda records: StreamFile.of(kind(records))),
        Encoding(f"data.{kind.suffix}", Records, lambda records: SizedFile.of(kind(records))),
    ]
