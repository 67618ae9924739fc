"""Which objects of an array exist."""

import itertools
import math
from collections.abc import Callable
from contextlib import aclosing

from arrayfs.core.base.tasks import for_each
from arrayfs.core.formats.precomputed.writing import ShardedStorage
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.numeric.regions import Cell
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.core.writing.targets import storage_of

_CONCURRENT_LISTINGS = 32


async def stored_cells(array: Array) -> set[Cell]:
    """The cells of the `write_grid` of a stored array that have an object now. It lists them."""
    storage = storage_of(array)
    await storage.prepare()
    names = await objects_under(storage.folder)
    counts = [-(-a // b) for a, b in zip(storage.array.shape, storage.shard_shape, strict=True)]
    if isinstance(storage, ShardedStorage):
        # Unless shards are boxes, no name tells that all of them have been written.
        if not storage.is_boxed or not math.prod(counts):
            return set()
        shards = set(itertools.product(*map(range, counts)))
    else:
        shards = {shard for name in names if (shard := storage.shard_named(name)) is not None}
    return {
        shard
        for shard in shards
        if all(map(int.__lt__, shard, counts))
        and storage.name_of(storage.first_cell(shard)) in names
    }


async def objects_under(
    folder: Folder, enters: Callable[[str], bool] = lambda _: True
) -> dict[str, ObjectInfo]:
    """All that lie there now, by their path, but for those in subfolders that it never `enters`."""
    folder = folder.fresh()
    found: dict[str, ObjectInfo] = {}
    pending = [""]

    async def visit(prefix: str) -> None:
        async with aclosing(folder.child(prefix).entries()) as entries:
            async for name, info, _ in entries:
                if info:
                    found[prefix + name] = info
                elif enters(prefix + name):
                    pending.append(f"{prefix}{name}/")

    while pending:
        level, pending = pending, []
        await for_each(visit, level, _CONCURRENT_LISTINGS)
    return found
