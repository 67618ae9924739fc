"""A deflate stream as a file. The inflater's state is saved at each block, to resume from."""

import dataclasses
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, naming
from arrayfs.core.base.limits import KiB, MiB, human_size
from arrayfs.core.io.blocks import BLOCK, BlockFile
from arrayfs.core.io.file import File
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

_INPUT_BYTES = 1 * MiB
_FEED_BYTES = 64 * KiB  # An inflater keeps a copy of the input that it has not used.
_STATE_BYTES = 48 * KiB + _FEED_BYTES
_GREATEST_RATIO = 1032


@dataclass(slots=True)
class _State:
    inflater: Any
    consumed: int = 0
    crc: int = 0

    def copy(self) -> "_State":
        return dataclasses.replace(self, inflater=self.inflater.copy())

    def inflate(self, data: Bytes, most: int) -> bytes:
        parts, rest = [], memoryview(data)
        while most and not self.inflater.eof:
            fed = rest[:_FEED_BYTES]
            try:
                parts.append(self.inflater.decompress(fed, most))
            except zlib.error as error:
                raise Damaged(f"the deflate data is damaged: {error}") from error
            used = len(fed) - len(self.inflater.unconsumed_tail)
            self.consumed += used
            self.crc = zlib.crc32(parts[-1], self.crc)
            most -= len(parts[-1])
            if not (rest := rest[used:]):
                break
        return b"".join(parts)


class InflatedFile(BlockFile):
    """The CRC covers the whole, so it is the read of the last block that checks it."""

    def __init__(self, engine: Engine, name: str, stored: File, size: int, crc: int) -> None:
        if size > _GREATEST_RATIO * stored.size:
            raise Damaged(f"{name}: {stored.size} deflated bytes cannot hold {size}")
        self.name = name
        self.size = size
        self._engine = engine
        self._stored = stored
        self._crc = crc
        self._token = object()
        self._turn = trio.Lock()

    async def block(self, number: int) -> bytes:
        cache = self._engine.cache
        kept: bytes | None = cache.get((self._token, "block", number))
        if kept is not None:
            return kept
        async with self._turn:
            block: bytes | None = cache.get((self._token, "block", number))
            if block is not None:
                return block
            first, state = self._resume(number)
            for current in range(first, number + 1):
                block = await self._inflate_block(current, state)
                cache.put((self._token, "block", current), block, len(block))
                cache.put((self._token, "state", current + 1), state.copy(), _STATE_BYTES)
        assert block is not None
        return block

    def _resume(self, number: int) -> tuple[int, _State]:
        """The nearest block, up to `number`, at which inflating can start."""
        for first in range(number, max(-1, number - limits.READ_BYTES // BLOCK), -1):
            if first == 0:
                return 0, _State(zlib.decompressobj(-zlib.MAX_WBITS))
            if saved := self._engine.cache.get((self._token, "state", first)):
                return first, saved.copy()
        raise TooLarge(
            f"{self.name}: it is deflated, so this read would first have to inflate more than "
            f"the limit of {human_size(limits.READ_BYTES)}"
        )

    async def _inflate_block(self, number: int, state: _State) -> bytes:
        size = min(BLOCK, self.size - number * BLOCK)
        parts, missing = [], size
        while missing:
            data = await self._stored.read(state.consumed, _INPUT_BYTES)
            with naming(self.name):
                parts.append(
                    await self._engine.compute(partial(state.inflate, data, missing), size)
                )
            missing -= len(parts[-1])
            if missing and (state.inflater.eof or not (data or parts[-1])):
                raise Damaged(f"{self.name}: the deflate data is truncated")
        if number * BLOCK + size == self.size and state.crc != self._crc:
            raise Damaged(f"{self.name}: its CRC-32 checksum does not match")
        return b"".join(parts)
