"""Zstd chunks too large to hold. Orbax makes one chunk of a whole unsharded array.

Such a chunk is decoded as a stream, a block at a time, so a sequential reader fetches it once
within any budget. A read of an earlier block that has left the cache starts again.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import partial

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.compression import zstd
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.io.blocks import BLOCK, BlockFile
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.model.sliced import SlicedArray
from arrayfs.core.model.strided import StridedArray
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import shape_of
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine

_INPUT_BYTES = 1 * MiB
_STATE_BYTES = 4 * MiB  # The window at the usual levels, and unused input.


@dataclass
class _State:
    decoder: zstd.ZstdDecompressor = field(default_factory=zstd.ZstdDecompressor)
    consumed: int = 0
    block: int = 0

    def decode(self, data: Bytes, most: int) -> bytes:
        if self.decoder.eof:  # Another frame follows.
            data, self.decoder = self.decoder.unused_data + data, zstd.ZstdDecompressor()
        try:
            return self.decoder.decompress(data, most)
        except zstd.ZstdError as error:
            raise Damaged(f"the zstd data is damaged: {error}") from error

    @property
    def needs_input(self) -> bool:
        return not self.decoder.unused_data if self.decoder.eof else self.decoder.needs_input


class _ZstdFile(BlockFile):
    def __init__(self, engine: Engine, name: str, stored: File, size: int) -> None:
        self.name = name
        self.size = size
        self._engine = engine
        self._stored = stored
        self._token = object()
        self._turn = trio.Lock()
        self._fault: tuple[int, str] | None = None

    async def block(self, number: int) -> bytes:
        return self._engine.cache.get((self._token, number)) or await self._advance(number)

    async def _advance(self, number: int) -> bytes:
        cache = self._engine.cache
        async with self._turn:
            block: bytes | None = cache.get((self._token, number))
            if block:
                return block
            if self._fault and number >= self._fault[0]:
                raise Damaged(self._fault[1])
            state: _State | None = cache.get(self._token)
            cache.drop(self._token)  # It is of no use after a failure or a cancellation.
            if state is None or state.block > number:
                state = _State()
            while True:
                try:
                    with naming(self.name):
                        block = await self._next_block(state)
                except Damaged as error:
                    self._fault = (state.block, str(error))
                    raise
                cache.put((self._token, state.block), block, len(block))
                state.block += 1
                if state.block > number:
                    cache.put(self._token, state, _STATE_BYTES)
                    return block

    async def _next_block(self, state: _State) -> bytes:
        left = self.size - state.block * BLOCK
        # The last block asks for one byte more, so that the frame's end is checked.
        parts, missing = [], BLOCK if left > BLOCK else left + 1
        while missing:
            data: Bytes = b""
            if state.needs_input:
                if not (data := await self._stored.read(state.consumed, _INPUT_BYTES)):
                    break
                state.consumed += len(data)
            parts.append(await self._engine.compute(partial(state.decode, data, missing), BLOCK))
            missing -= len(parts[-1])
        if missing != (left <= BLOCK) or (missing and not state.decoder.eof):
            raise Damaged(f"truncated, or of the wrong size: it must decode to {self.size} bytes")
        return b"".join(parts)


def _counts(array: ZarrArray) -> list[int]:
    return [-(-size // n) for size, n in zip(array.shape, array.chunk_shape, strict=True)]


def has_long_chunks(array: ZarrArray) -> bool:
    layout = array.layout_under("zstd")
    return (
        array.chunk_bytes > array.engine.budget // 8
        and 0 < math.prod(_counts(array)) <= limits.TENSOR_SLICES
        and layout is not None
        and layout == Layout.dense(layout.shape, layout.dtype, range(len(layout.shape)))
    )


async def stream_chunks(array: ZarrArray) -> Array:
    """The same array, given that it `has_long_chunks`. With a chunk absent, it is left as it is."""
    layout, engine, pieces = array.layout_under("zstd"), array.engine, []
    assert layout is not None
    cells = list(itertools.product(*map(range, _counts(array))))
    places = [place for place in await array.locate(cells) if place]
    if len(places) < len(cells):
        return array
    files = await gather(array.folder.file, [place.name for place in places])
    for cell, place, stored in zip(cells, places, files, strict=True):
        if stored is None:
            return array
        if place.part is not None:
            stored = stored.section(place.part.start, place.part.stop)
        file = _ZstdFile(engine, array.folder.locate(place.name), stored, layout.size)
        box = tuple(
            range(index * step, index * step + size)
            for index, step, size in zip(cell, array.chunk_shape, array.extent(cell), strict=True)
        )
        within = Layout(shape_of(box), layout.dtype, layout.strides)
        pieces.append((box, StridedArray(engine, array.name, array.format, file, within)))
    return SlicedArray(array.shape, pieces)
