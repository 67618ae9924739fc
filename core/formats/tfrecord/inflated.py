"""Reading anywhere in a gzip or zlib stream, from states of the decoder kept along the way."""

import bisect
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import KiB, MiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.file import File
from arrayfs.core.io.volume import Volume
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.verify.audit import read_through

STATE_BYTES = 48 * KiB
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_FED_BYTES = 32 * KiB  # A state keeps the input that it has not used.
_BLOCKS_AT_ONCE = 8


class _Decoder:
    """Of one stream, or of several in a row."""

    def __init__(self, state: Any = None) -> None:
        self._state = state or zlib.decompressobj(_EITHER_HEADER)

    @property
    def is_at_an_end(self) -> bool:
        return bool(self._state.eof)

    def copy(self) -> "_Decoder":
        return _Decoder(None if self._state.eof else self._state.copy())

    def inflate(self, data: Bytes, most: int) -> tuple[bytes, int]:
        """Up to `most` bytes, and how much of `data` they took."""
        parts, used = [], 0
        try:
            while most:
                fed = data[used : used + _FED_BYTES]
                if self._state.eof:
                    if not fed:
                        break
                    if not bytes(fed).strip(b"\0"):  # Padding.
                        used += len(fed)
                        continue
                    self._state = zlib.decompressobj(_EITHER_HEADER)
                parts.append(self._state.decompress(fed, most))
                most -= len(parts[-1])
                left = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
                used += len(fed) - len(left)
                if not fed:
                    break
        except zlib.error as error:
            raise Damaged(f"its compressed data is damaged: {error}") from error
        return b"".join(parts), used


def inflate_start(data: Bytes, size: int) -> bytes | None:
    """The first `size` bytes or fewer; None unless `data` begins a stream."""
    try:
        return _Decoder().inflate(data, size)[0]
    except Damaged:
        return None


class _Mark(NamedTuple):
    offset: int
    stored_offset: int
    decoder: _Decoder


class Inflated(Volume):
    """Readable as far as `scan` has come."""

    def __init__(self, engine: Engine, stored: File) -> None:
        self.name = stored.name
        self.size = 0
        self.marks = [_Mark(0, 0, _Decoder())]
        self._engine = engine
        self._stored = stored
        self._token = object()

    async def scan(self) -> AsyncGenerator[bytes]:
        """All the bytes, once. Raises Damaged where they end too early."""
        spacing = MiB if self._stored.size < 64 * MiB else 4 * MiB
        decoder, position = _Decoder(), 0
        async with aclosing(read_through(self._stored)) as blocks:
            async for block in blocks:
                data = memoryview(block)
                while True:
                    room = self.marks[-1].offset + spacing - self.size
                    step = partial(decoder.inflate, data, room)
                    inflated, used = await self._engine.compute(step, room)
                    data, position = data[used:], position + used
                    self.size += len(inflated)
                    yield inflated
                    if len(inflated) < room:
                        break
                    self.marks.append(_Mark(self.size, position, decoder.copy()))
                    self._check_size()
        if not decoder.is_at_an_end:
            raise Damaged("its compressed data is truncated")

    def _check_size(self) -> None:
        if self.size > limits.READ_BYTES:
            most = human_size(limits.READ_BYTES)
            raise TooLarge(f"{self.name}: it decompresses to more than the limit of {most}")
        if len(self.marks) * STATE_BYTES > self._engine.budget // 4:
            raise TooLarge(f"{self.name}: its index is over the limit of a quarter of the memory")

    async def read(self, spans: Sequence[range], *, bulk: bool = False) -> list[Bytes]:
        results = [allocate(len(span)).data for span in spans]
        takers = defaultdict(list)
        for span, out in zip(spans, results, strict=True):
            first = bisect.bisect_right(self.marks, span.start, key=_offset) - 1
            for number in range(first, bisect.bisect_left(self.marks, span.stop, key=_offset)):
                takers[number].append((span, out))

        async def copy_from(number: int) -> None:
            key, load = (self._token, number), partial(self._block, number)
            whole: bytes = await self._engine.cached(key, load, len)
            block = memoryview(whole)
            at = self.marks[number].offset
            for span, out in takers[number]:
                start, stop = max(span.start, at), min(span.stop, at + len(block))
                out[start - span.start : stop - span.start] = block[start - at : stop - at]

        await for_each(copy_from, list(takers), _BLOCKS_AT_ONCE)
        return list(results)

    async def _block(self, number: int) -> bytes:
        mark = self.marks[number]
        following = self.marks[number + 1 : number + 2]
        stop, stored_stop = following[0][:2] if following else (self.size, self._stored.size)
        size = stop - mark.offset
        # Past damage, the last mark can be far from the end. No data grows to twice its size.
        stored_size = min(stored_stop - mark.stored_offset, 2 * size + MiB)
        with self._engine.cache.charge(size + stored_size):
            data = await self._stored.read_planned(mark.stored_offset, stored_size, keep=False)
            block, _ = await self._engine.compute(
                partial(mark.decoder.copy().inflate, data, size), size
            )
        if len(block) < size:
            raise Damaged(f"{self.name}: its compressed data ends early")
        return block


def _offset(mark: _Mark) -> int:
    return mark.offset
