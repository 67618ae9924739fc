"""Replacing one stored object, without losing what another writer has put in it meanwhile."""

import itertools
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import trio
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Changed, Damaged, naming
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.folder import Folder
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.runtime.buffers import Bytes, allocate_array
from arrayfs.core.runtime.context import STREAMING, ReadContext
from arrayfs.core.stores.backend import Condition, Expected, Fetched, ObjectInfo
from arrayfs.core.writing.patches import Change, Patch
from arrayfs.core.writing.storage import Storage

T = TypeVar("T")

CONCURRENT_OBJECTS = 96
_JOB_BYTES = 2 * MiB  # Small chunks of a shard go to a thread together.
_CONCURRENT_JOBS = 16
_LEAST_PAUSE_SECONDS = 0.002
_PAUSE_ATTEMPTS = 16  # A pause is at most as long as so many attempts take,
_MOST_PAUSE_SECONDS = 5  # or this.

_jitter = random.SystemRandom()  # Forked writers, or seeded ones, must not pause alike.
_turns: WeakValueDictionary[Hashable, trio.Lock] = WeakValueDictionary()


async def until_unopposed(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` while it raises Changed. Each conflict means that another writer won."""
    started = trio.current_time()
    for conflicts in itertools.count(1):
        before = trio.current_time()
        try:
            return await attempt()
        except Changed as error:
            if trio.current_time() - started > limits.CONFLICT_SECONDS:
                raise Changed(
                    f"{error}; other writers came first {conflicts} times in a row"
                ) from error
        took = max(_LEAST_PAUSE_SECONDS, trio.current_time() - before)
        longest = min(_MOST_PAUSE_SECONDS, took * min(1 << conflicts, _PAUSE_ATTEMPTS))
        await trio.sleep(_jitter.uniform(0, longest))
    raise AssertionError


@asynccontextmanager
async def turn_at(storage: Storage, name: str, size: int) -> AsyncIterator[ReadContext]:
    """Room for `size` bytes. This process's writers of one object queue rather than conflict."""
    engine = storage.array.engine
    lock = _turns.setdefault((engine, storage.folder.locate(name)), trio.Lock())
    context = ReadContext(streaming=True, started=trio.current_time())
    async with lock, engine.reserve_fetch(size, context):
        yield context


async def read_afresh(folder: Folder, name: str) -> Fetched | None:
    fresh = folder.fresh()
    stored = await fresh.read(name, limit=limits.REWRITTEN_BYTES, context=STREAMING)
    fresh.discard(name)  # It is about to be replaced.
    return stored


def expectation(info: ObjectInfo | None) -> Expected:
    return info or Condition.ABSENT


async def rewrite(change: Change, seen: Expected = Condition.ANY) -> None:
    """Store the edits. Raises Changed if the object was `seen` at another version."""
    storage, name, edits = change
    folder, first = storage.folder, next(iter(edits))
    beside = regions.count(storage.cells_beside(first))
    whole = len(edits) == beside and all(
        patches[0].covers(storage.extent(cell)) for cell, patches in edits.items()
    )

    async def put(old: Mapping[Any, Bytes], replaces: Expected) -> None:
        await folder.write(
            name, await _packed(change, old, context), replaces=replaces, context=context
        )

    async def merge() -> None:
        stored = await read_afresh(folder, name)
        found = expectation(stored.info if stored else None)
        if seen is not Condition.ANY and not is_same(seen, found):
            raise Changed(f"{folder.locate(name)}: another writer changed it after it was read")
        try:
            await put(await unpacked(storage, name, stored), found)
        except Damaged:
            if not whole:
                raise
            await put({}, found)

    async with turn_at(
        storage, name, storage.chunk_bytes * (beside + (not whole) * len(edits))
    ) as context:
        if whole and not storage.overhangs(first):
            return await put({}, seen)
        if seen is not Condition.ANY:
            return await merge()
        if whole:  # If the array has grown since it was opened, others may have filled the rest.
            try:
                return await put({}, Condition.ABSENT)
            except Changed:
                pass
        return await until_unopposed(merge)


def is_same(one: Expected, other: Expected) -> bool:
    if isinstance(one, ObjectInfo) and isinstance(other, ObjectInfo):
        return one.generation == other.generation
    return one is other


async def unpacked(storage: Storage, name: str, stored: Fetched | None) -> dict[Any, Bytes]:
    if stored is None:
        return {}
    with naming(storage.folder.locate(name)):
        return await storage.array.engine.compute(
            partial(storage.unpack, stored), len(stored.data), STREAMING
        )


async def _packed(
    change: Change, old: Mapping[Any, Bytes], context: ReadContext
) -> Sequence[Bytes]:
    """Chunks of a shard that are not edited keep their encoded bytes."""
    storage, name, edits = change
    engine, chunks, cells = storage.array.engine, dict(old), list(edits)
    per_job = max(1, _JOB_BYTES // storage.chunk_bytes)

    def encode(some: Sequence[Cell]) -> None:
        for cell in some:
            slot = storage.slot(cell)
            chunks[slot] = storage.encode(edited(storage, cell, old.get(slot), edits[cell]))

    def encode_and_pack() -> Sequence[Bytes]:
        encode(cells)
        return storage.pack(chunks)

    async def run_job(start: int) -> None:
        job = partial(encode, cells[start : start + per_job])
        await engine.compute(job, 2 * per_job * storage.chunk_bytes, context)

    with naming(storage.folder.locate(name)):
        if len(cells) <= per_job:
            return await engine.compute(
                encode_and_pack, 2 * len(cells) * storage.chunk_bytes, context
            )
        await for_each(run_job, range(0, len(cells), per_job), _CONCURRENT_JOBS)
        return await engine.compute(partial(storage.pack, chunks), MiB, context)


def edited(
    storage: Storage, cell: Cell, old: Bytes | None, patches: Sequence[Patch]
) -> NDArray[Any]:
    """The chunk, at its stored shape, that `patches` make of the encoded one."""
    shape = storage.stored_shape(cell)
    covered = bool(patches) and patches[0].covers(shape)
    if covered and len(patches) == 1:
        return patches[0].converted()
    chunk = allocate_array(shape, storage.fill.dtype)
    if not covered:
        before = None if old is None else storage.decode(old, cell)
        if before is None or before.size < math.prod(shape):
            chunk[...] = storage.fill
        if before is not None:
            chunk[regions.as_index(regions.whole(before.shape))] = before
    for patch in patches:
        patch.apply(chunk)
    return chunk
