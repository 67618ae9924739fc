"""Storing the objects of a large write several at a time.

A lock, a reservation and a hop to a thread cost more than encoding a small chunk does. So chunks
that are replaced whole, and need nothing from the store, share those in groups.
"""

from collections.abc import Iterable, Iterator, Sequence

from arrayfs.core.base.errors import naming
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.gate import Gate
from arrayfs.core.writing.objects import CONCURRENT_OBJECTS, Guard, edited, lock_objects, rewrite
from arrayfs.core.writing.patches import ObjectEdit

_GROUP_OBJECTS = 8
_GROUP_BYTES = 8 * MiB
_GROUPS_IN_BUDGET = 128  # Enough must fit the memory budget for every core to have one.
_GROWTH = 8  # A group is at most this fraction of what came before, so a short write has none.
_SMALL_BYTES = 256 * KiB


async def store_all(changes: Iterable[ObjectEdit], guard: Guard) -> None:
    """As `rewrite` for each. They are of one array, and of different objects."""
    # A group waits for its slowest member, so twice as many small objects are kept under way.
    # More large ones would only fill memory. In a local folder, each holds a descriptor.
    room = Gate(2 * CONCURRENT_OBJECTS, 2 * CONCURRENT_OBJECTS)

    async def store(group: Sequence[ObjectEdit]) -> None:
        weight = 1 if group[0].encoder.chunk_bytes <= _SMALL_BYTES else 2
        async with room.hold(weight * len(group)):
            await (_replace(group, guard) if len(group) > 1 else rewrite(group[0], guard))

    await for_each(store, _groups(changes), CONCURRENT_OBJECTS)


def _groups(changes: Iterable[ObjectEdit]) -> Iterator[list[ObjectEdit]]:
    group: list[ObjectEdit] = []
    for count, change in enumerate(changes):
        if not _is_one_full_chunk(change):
            yield [change]
            continue
        group.append(change)
        most_bytes = min(_GROUP_BYTES, change.encoder.array.engine.budget // _GROUPS_IN_BUDGET)
        most = min(_GROUP_OBJECTS, most_bytes // change.encoder.chunk_bytes, count // _GROWTH)
        if len(group) >= most:
            yield group
            group = []
    if group:
        yield group


def _is_one_full_chunk(change: ObjectEdit) -> bool:
    """Such an object has no room past the array's edge, where others may have written."""
    encoder, _, edits = change
    if encoder.shard_shape != encoder.chunk_shape:
        return False
    return all(patches[0].covers(encoder.chunk_shape) for patches in edits.values())


async def _replace(group: Sequence[ObjectEdit], guard: Guard) -> None:
    encoder = group[0].encoder

    def encode() -> dict[str, Sequence[Bytes]]:
        objects = {}
        for _, name, edits in group:
            ((cell, patches),) = edits.items()
            with naming(encoder.folder.locate(name)):
                chunk = encoder.encode(edited(encoder, cell, None, patches))
                objects[name] = encoder.pack({encoder.slot(cell): chunk})
        return objects

    names, size = {change.name for change in group}, len(group) * encoder.chunk_bytes
    async with lock_objects(encoder, names, size) as context:
        # Only one chunk at a time is held decoded, but the whole group is too much for the loop.
        working = max(2 * encoder.chunk_bytes, min(size, MiB))
        objects = await encoder.array.engine.compute(encode, working, context)
        await guard()
        await encoder.folder.write_all(objects, context)
