"""One pass of a copy: from one array to another, a block at a time, in any process."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import trio

from arrayfs.core.api.arrays.sources import ArraySource, StoredSource
from arrayfs.core.api.blocking import Runtime
from arrayfs.core.api.copying.destinations import with_channels
from arrayfs.core.api.copying.journal import Journal
from arrayfs.core.base.errors import Changed
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.namespace import registry
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.blocks import block_grid, blocks, cell_region, cells_in, relative
from arrayfs.core.numeric.regions import Cell, Grid, Region
from arrayfs.core.runtime.buffers import allocate_array
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.writing.targets import write_grid
from arrayfs.core.writing.write import write_region
from arrayfs.core.writing.writer import Documents

_STAGE_CHUNK_BYTES = 8 * MiB
_MOST_REREADING = 4  # Up to this, decoding again is cheaper than a staging array.
_CONCURRENT_WRITES = 64


@dataclass(frozen=True)
class PendingSource(ArraySource):
    """An array whose metadata is not stored."""

    place: StoredSource
    path: str
    format: str
    documents: Documents

    async def top(self, runtime: Runtime) -> Folder:
        return (await self.place.parent(runtime)).child("".join(self.place.names))

    async def _open(self, runtime: Runtime) -> Array:
        folder = (await self.top(runtime)).child(self.path)
        array = registry.writers()[self.format].open(folder, self.documents)
        array.require_every_chunk()  # Another run of this copy may finish and delete the stage.
        return array


class Block(NamedTuple):
    region: Region
    parts: Sequence[Region]
    """The parts of `region` that have yet to be written."""

    @property
    def elements(self) -> int:
        return sum(map(regions.count, self.parts))


@dataclass(frozen=True)
class Pass:
    source: ArraySource
    target: PendingSource
    journal: Journal
    journal_folder: str

    async def copy(self, runtime: Runtime, block: Block) -> None:
        target = await self.target.array(runtime)
        source = with_channels(await self.source.array(runtime), target.format)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise Changed(f"{source.name}: its shape or dtype has changed during the copy")
        home = (await self.target.top(runtime)).child(self.journal_folder)

        async def write(part: Region) -> None:
            await write_region(target, part, values[regions.as_index(relative(part, block.region))])

        context = ReadContext(streaming=True, started=trio.current_time(), scan=True)
        size = regions.count(block.region) * source.dtype.itemsize
        async with runtime.engine.reserve_piece(size, context):
            values = allocate_array(regions.shape_of(block.region), source.dtype)
            await source.read_with(block.region, values, context)
            await self.journal.check_current(home)
            await for_each(write, block.parts, _CONCURRENT_WRITES)


def unfinished_blocks(target: Array, grids: Sequence[Grid], done: Set[Cell]) -> Iterator[Block]:
    cells = write_grid(target)
    for region in blocks(target.shape, grids):
        within = list(cells_in(region, cells)) if done else []
        parts = [cell_region(target.shape, cells, cell) for cell in within if cell not in done]
        if len(parts) == len(within):
            yield Block(region, [region])
        elif parts:
            bounds = tuple(
                range(min(r.start for r in axis), max(r.stop for r in axis))
                for axis in zip(*parts, strict=True)
            )
            yield Block(bounds, parts)


def grid_between(source: Array, target: Array, least: int, most: int) -> tuple[Grid, ...]:
    """A grid of blocks of `least` to `most` bytes, each of whole chunks or shards of `target`."""
    size = source.dtype.itemsize
    cells = write_grid(target)
    return block_grid(source.shape, cells, min(least, most) // size, most // size, source.grids)


def stage_chunks(source: Array, target: Array, most: int) -> tuple[int, ...]:
    """The chunks of a staging array, or () if the copy needs none. It needs one if the two chunk
    shapes are so unlike that no block of `most` bytes holds whole chunks of both.
    """
    written = grid_between(source, target, 0, most)
    if not all(source.shape) or _rereading(source, written) <= _MOST_REREADING:
        return ()
    size, cells = source.dtype.itemsize, write_grid(target)
    read = block_grid(source.shape, source.grids, 0, most // size, cells)
    chunks = [min(a.size, b.size, n) for a, b, n in zip(read, written, source.shape, strict=True)]
    while math.prod(chunks) * size > max(size, min(most, _STAGE_CHUNK_BYTES)):
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    staged = block_grid(source.shape, list(map(Grid, chunks)), 0, most // size, source.grids)
    return tuple(chunks) if _rereading(source, staged) + 3 < _rereading(source, written) else ()


def _rereading(source: Array, grids: Sequence[Grid]) -> float:
    """About how often each stored byte is decoded, if `source` is read in such blocks."""
    first = cell_region(source.shape, grids, [0] * len(grids))
    shares = math.prod(source.shape) / regions.count(first)
    whole = source.cost(regions.whole(source.shape))
    return source.cost(first).decoded * shares / max(1, whole.decoded)
