"""Verifying an array, and any folder of members."""

import hashlib
import math
from contextlib import aclosing
from functools import partial

from arrayfs.core.base.errors import Damaged, TooLarge
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.encodings.nested_json import encode_json
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.io.file import read_through
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Content
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.context import STREAMING
from arrayfs.core.verify.audit import Audit, Verifier, combine
from arrayfs.core.verify.chunks import Census
from arrayfs.core.views.elementwise import largest_tile_bytes, read_tile

_CONCURRENT_CELLS = 32


async def hash_array(array: Array, audit: Audit) -> str | None:
    """The SHA-256 of `data.raw`. Call `audit.expect` first."""
    census = Census(array)
    with census.watching():
        digest = await _hash_values(array, audit)
    if digest:
        await census.report(audit)
    return digest


async def _hash_values(array: Array, audit: Audit) -> str | None:
    digest, done, size = hashlib.sha256(), 0, math.prod(array.shape) * array.dtype.itemsize
    try:
        # Strings of variable length have no `data.raw`.
        file = await encode_json(array) if array.dtype.hasobject else ArrayFile(array)
        async with aclosing(read_through(file)) as blocks:
            async for data in blocks:
                await array.engine.compute(partial(digest.update, data), min(len(data), MiB))
                done += len(data)
                audit.advance(len(data))
    except Damaged as error:
        audit.damaged(str(error))
        await _find_all_damage(array, audit, done, size)
        return None
    except TooLarge as error:
        audit.damaged(str(error))
        return None
    return digest.hexdigest()


async def _find_all_damage(array: Array, audit: Audit, done: int, size: int) -> None:
    """Read what follows the `done` bytes a chunk at a time, so that no fault hides another."""
    width = array.dtype.itemsize

    async def check(cell: Region) -> None:
        with audit.part():
            await read_tile(array, STREAMING, cell, lambda values: None)
        audit.advance(regions.count(cell) * width)

    for box in regions.c_order_boxes(array.shape, done // width, size // width):
        tiles = regions.tiles(box, array.grids, 1, largest_tile_bytes(array) // width)
        await for_each(check, map(partial(regions.select, box), tiles), _CONCURRENT_CELLS)


async def verify_array(array: Array, audit: Audit, name: str) -> str | None:
    audit.expect(math.prod(array.shape) * array.dtype.itemsize)
    digest = await hash_array(array, audit)
    if digest and name:
        audit.hashed(name, digest)
    return digest


async def verify_members(content: Content, audit: Audit, name: str) -> str | None:
    digests = {}
    async with aclosing(content.members()) as members:
        async for member in members:
            with audit.part():
                item = await content.member(member.name)
                path = f"{name}/{member.name}" if name else member.name
                if isinstance(item, Content) and (digest := await audit.verify(item, path)):
                    digests[member.name] = digest
    return combine(digests)


ARRAY_VERIFIER = Verifier(Array, verify_array)
MEMBERS_VERIFIER = Verifier(Content, verify_members)
