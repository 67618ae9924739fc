"""A whole view as one file: `stream.*`, made as it is read, and `data.*`, measured beforehand."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, TooLarge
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

    @abstractmethod
    def encode(self, records: list[Record]) -> File:
        """The part of the file that holds `records`. It may be called in any thread."""


class StreamFile(File):
    is_stream = True
    size = 0

    def __init__(self, encoder: Encoder) -> None:
        self.name = encoder.records.name
        self._encoder = encoder

    async def open(self) -> File:
        return _OpenStream(self._encoder)

    async def read(self, offset: int, size: int) -> Bytes:
        with closing(await self.open()) as stream:
            return await stream.read(offset, size)


class _OpenStream(File):
    """One reader's position. Seeking ahead reads what lies between; seeking far back restarts."""

    is_stream = True
    size = 0

    def __init__(self, encoder: Encoder) -> None:
        self.name = encoder.records.name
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
            passed = self._start if offset >= self._start else 0
            if offset - passed - self._piece.size > limits.SKIPPED_BYTES:
                raise BadRequest(
                    f"{self.name}: a stream cannot seek over more than "
                    f"{human_size(limits.SKIPPED_BYTES)}; use slice= to begin at a later record"
                )
            if offset < self._start:
                self.close()
                self._start = self._position = 0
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
                    if parts:
                        break  # The next read meets the error.
                    raise
                offset += len(parts[-1])
            return parts[0] if len(parts) == 1 else b"".join(parts)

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

    def __init__(self, encoder: Encoder, positions: list[int], offsets: list[int]) -> None:
        records = encoder.records
        super().__init__(records.engine, records.name, offsets[-1] + len(encoder.trailer))
        self._encoder = encoder
        self._positions = positions
        self._offsets = [*offsets, self.size]

    @classmethod
    async def measure(cls, encoder: Encoder) -> File:
        records = encoder.records

        def refusal(excess: str) -> TooLarge:
            return TooLarge(
                f"{records.name}: data.{encoder.suffix} would need {excess}; "
                f"read stream.{encoder.suffix}, or take a slice first"
            )

        if records.length > limits.SIZED_VALUES:
            raise refusal(f"more than the limit of {limits.SIZED_VALUES:,} values")
        positions, offsets, values, fetched = [0], [0], 0, 0

        def measure(batch: list[Record]) -> tuple[int, int]:
            return encoder.encode(batch).size, sum(len(record.values) for record in batch)

        with closing(Scanner(records, encoder.to_load_for_size, measure)) as scanner:
            while batch := await scanner.next():
                size, count = batch.unwrap()
                positions.append(batch.positions.stop)
                offsets.append(offsets[-1] + size)
                if (values := values + count) > limits.SIZED_VALUES:
                    raise refusal(f"more than the limit of {limits.SIZED_VALUES:,} values")
                if (fetched := fetched + batch.stored) > limits.SIZED_BYTES:
                    most = human_size(limits.SIZED_BYTES)
                    raise refusal(f"more than the limit of {most} read to tell its size")
        return cls(encoder, positions, offsets)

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
    async def stream(records: Records) -> File:
        return StreamFile(kind(records))

    return [
        Encoding(f"stream.{kind.suffix}", Records, stream),
        Encoding(f"data.{kind.suffix}", Records, lambda records: SizedFile.measure(kind(records))),
    ]
