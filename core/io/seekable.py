"""Reading anywhere in a compressed stream, a block at a time.

The decompressor's state is saved where a block starts, and a read resumes from the nearest saved
state. States are kept in the cache, or for good by a `scan`. Where the library cannot copy a state,
it is saved only where a read ends, so a sequential reader is still served in one pass.
"""

import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import trio

from arrayfs.core.base.errors import Damaged, TooLarge, naming
from arrayfs.core.base.limits import READ_BYTES, MiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.codecs.incremental import Decompressor
from arrayfs.core.io.bridge import Read
from arrayfs.core.io.file import File
from arrayfs.core.io.source import EXACT, ONCE, FetchHint
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.runtime.engine import Engine

_BLOCK = 4 * MiB
_INPUT_BYTES = 1 * MiB
_BLOCKS_AT_ONCE = 8


@dataclass(slots=True)
class _State:
    decompressor: Decompressor
    consumed: int = 0
    crc: int = 0

    def copy(self) -> "_State | None":
        twin = self.decompressor.copy()
        return _State(twin, self.consumed, self.crc) if twin else None


class DecompressedFile(File):
    def __init__(
        self,
        engine: Engine,
        name: str,
        stored: File,
        start: Callable[[], Decompressor],
        size: int | None = None,
        crc: int | None = None,
    ) -> None:
        """With no `size`, it can be read as far as `scan` has come.

        The read of the last block checks the CRC-32 of the whole, or else that the stream ends.
        """
        self.name = name
        self.size = size or 0
        self.id = stored.id.derived(f"{start().name} {size} {crc}")
        self._engine = engine
        self._stored = stored
        self._start = start
        self._crc = crc
        self._block_bytes = MiB if size is None and stored.size < 64 * MiB else _BLOCK
        self._scanned: list[_State] = []
        self._lock = trio.Lock()
        self._fault: tuple[int, str] | None = None

    @property
    def index_bytes(self) -> int:
        """The memory that the states from `scan` take."""
        return len(self._scanned) * self._start().state_bytes

    async def scan(self) -> AsyncGenerator[bytes]:
        """All the bytes, once. The states must be of a kind that can be copied."""
        state, size = _State(self._start()), self._block_bytes
        with closing(await self._stored.open()):
            while self.size == len(self._scanned) * size:
                if self.size > READ_BYTES:
                    most = human_size(READ_BYTES)
                    raise TooLarge(f"{self.name}: it decompresses to more than the limit of {most}")
                self._scanned.append(state.copy() or state)
                block = await self._decompress(state, size, self._stored.read, FOREGROUND)
                self.size += len(block)
                yield block
        if not state.decompressor.is_at_end:
            raise Damaged("its compressed data is truncated")

    async def read(self, offset: int, size: int) -> Bytes:
        return await self.read_at(offset, size)

    async def read_ranges(
        self, ranges: Sequence[range], context: ReadContext, hint: FetchHint = EXACT
    ) -> list[Bytes]:
        results = [allocate(len(part)).data for part in ranges]
        destinations, size = defaultdict(list), self._block_bytes
        for part, out in zip(ranges, results, strict=True):
            for number in range(part.start // size, -(-part.stop // size)) if part else ():
                destinations[number].append((part, out))

        async def copy_from(number: int) -> None:
            load = partial(self._from_scan if self._scanned else self._advance, number, context)
            whole: bytes = await self._engine.cached(("block", *self.id, number), load, len)
            block, at = memoryview(whole), number * size
            for part, out in destinations[number]:
                start, stop = max(part.start, at), min(part.stop, at + size)
                out[start - part.start : stop - part.start] = block[start - at : stop - at]

        await for_each(copy_from, sorted(destinations), _BLOCKS_AT_ONCE if self._scanned else 1)
        return list(results)

    async def _from_scan(self, number: int, context: ReadContext) -> bytes:
        """The scan told where each block's input lies, so blocks need not wait for each other."""
        first, *following = self._scanned[number : number + 2]
        size = min(self._block_bytes, self.size - number * self._block_bytes)
        end = following[0].consumed if following else self._stored.size

        async def read(offset: int, _: int) -> Bytes:
            # After damage the end may be far away, but no data grows to twice its size.
            return await self._stored.read_at(
                offset, min(end - offset, 2 * size + MiB), context, ONCE
            )

        with self._engine.cache.charge(2 * size):
            block = await self._decompress(first.copy() or first, size, read, context)
        if len(block) < size:
            raise Damaged(f"{self.name}: its compressed data ends early")
        return block

    async def _advance(self, number: int, context: ReadContext) -> bytes:
        cache = self._engine.cache
        async with self._lock:
            block: bytes = cache.get(("block", *self.id, number))
            if block:  # The previous holder of the lock made it on the way to a later block.
                return block
            if self._fault and number >= self._fault[0]:
                raise Damaged(self._fault[1])
            first, state = self._resume(number)
            for current in range(first, number + 1):
                try:
                    with naming(self.name):
                        block = await self._next_block(current, state, context)
                except Damaged as error:  # Remembered, since the kernel repeats a failed read.
                    self._fault = current, str(error)
                    raise
                cache.put(("block", *self.id, current), block, len(block))
                if (saved := state.copy()) or current == number:
                    key = ("state", *self.id, current + 1)
                    cache.put(key, saved or state, state.decompressor.state_bytes)
        return block

    def _resume(self, number: int) -> tuple[int, _State]:
        """The nearest block, up to `number`, at which decompressing can start."""
        for first in range(number, max(-1, number - READ_BYTES // _BLOCK), -1):
            if first == 0:
                return 0, _State(self._start())
            if saved := self._engine.cache.get(key := ("state", *self.id, first)):
                if not (twin := saved.copy()):
                    self._engine.cache.drop(key)
                return first, twin or saved
        raise TooLarge(
            f"{self.name}: it is compressed as one stream, so this read would first have to "
            f"decompress more than the limit of {human_size(READ_BYTES)}"
        )

    async def _next_block(self, number: int, state: _State, context: ReadContext) -> bytes:
        left, name = self.size - number * _BLOCK, state.decompressor.name
        must_end = left <= _BLOCK and self._crc is None  # Asking for a byte more shows the end.
        size = min(left, _BLOCK)
        block = await self._decompress(state, size + must_end, self._stored.read, context)
        if len(block) != size or (must_end and not state.decompressor.is_at_end):
            raise Damaged(
                f"the {name} data is truncated, or of the wrong size for {self.size} bytes"
            )
        if left <= _BLOCK and self._crc not in (None, state.crc):
            raise Damaged("its CRC-32 checksum does not match")
        return block

    async def _decompress(
        self, state: _State, size: int, read: Read, context: ReadContext
    ) -> bytes:
        """`size` bytes, or fewer if the input ends."""

        def step(data: Bytes, most: int) -> tuple[bytes, int]:
            part, used = state.decompressor.decompress(data, most)
            state.consumed += used
            if self._crc is not None:
                state.crc = zlib.crc32(part, state.crc)
            return part, used

        parts = []
        while size:
            data = await read(state.consumed, _INPUT_BYTES)
            part, used = await self._engine.compute(partial(step, data, size), size, context)
            if not (part or used):
                break
            parts.append(part)
            size -= len(part)
        return b"".join(parts)
