"""What a transaction promises, with a second client for the other writer."""

import numpy as np
import pytest

from arrayfs.core.base.errors import BadRequest, Changed, TooLarge
from arrayfs.core.writing.targets import encoder_of
from arrayfs.core.writing.write import StoreTransaction
from tests.core.writing.support import connect, read, view, write
from tests.support.samples import zarr_objects

ONES = zarr_objects(np.ones(8, "u1"), (2,), shards=(4,))


@pytest.fixture
async def client():
    async with connect(ONES) as client:
        yield client


@pytest.fixture
async def other(client):
    async with connect(client.backend) as other:
        yield other


async def test_writes_are_held_seen_by_their_owner_and_merged(client, other):
    array, transaction = await client.open(), StoreTransaction()
    values = np.array([5, 6, 7], "u1")
    await write(array, values, "slice=:3", transaction)
    values[:] = 0
    await write(await client.open(), 9, "slice=1:7:4", transaction)
    assert (await read(transaction.view(array))).tolist() == [5, 9, 7, 1, 1, 9, 1, 1]
    assert (await read(transaction.view(await view(array, "downsample=4,max")))).tolist() == [9, 9]
    assert (await read(array)).tolist() == [1] * 8 and not client.backend.changes
    await write(await other.open(), 3, "slice=2:4")
    client.backend.changes.clear()
    await transaction.commit()
    assert sorted(client.backend.changes) == ["c/0", "c/1"]
    assert (await read(array)).tolist() == [5, 9, 7, 3, 1, 9, 1, 1]


async def test_parts_that_cover_a_shard_need_no_read(client):
    array, transaction = await client.open(), StoreTransaction(atomic=True)
    for index in range(4):
        await write(array, index, f"slice={index}", transaction)
    client.backend.reads.clear()
    await transaction.commit()
    assert not client.backend.reads
    assert (await read(array)).tolist() == [0, 1, 2, 3, 1, 1, 1, 1]


async def test_an_abort_drops_everything(client):
    array, transaction = await client.open(), StoreTransaction()
    await encoder_of(array).prepare()  # What it learns of the folder stays cached.
    used = array.engine.cache.used
    await write(array, 5, "", transaction)
    transaction.abort()
    with pytest.raises(BadRequest, match="ended"):
        await transaction.commit()
    assert not client.backend.changes and array.engine.cache.used == used


@pytest.mark.parametrize("second", ["write", "read"])
async def test_atomic_refuses_two_objects(client, second):
    array, transaction = await client.open(), StoreTransaction(atomic=True, repeatable_read=True)
    await write(array, 5, "slice=0", transaction)
    if second == "write":
        await write(array, 5, "slice=7", transaction)
    else:
        await read(transaction.view(await view(array, "slice=7")))
    with pytest.raises(BadRequest, match="one chunk or shard, not 2"):
        await transaction.commit()
    assert not client.backend.changes


@pytest.mark.parametrize("target", ["slice=0", "slice=:4", "slice=7", "slice=:", "slice=:0"])
async def test_a_repeatable_read_that_went_stale_stops_the_commit(client, other, target):
    array, transaction = await client.open(), StoreTransaction(repeatable_read=True)
    first = transaction.view(await view(array, "slice=0"))
    await read(first)
    await write(array, 5, target, transaction)
    await write(await other.open(), 3, "slice=0")
    with pytest.raises(Changed, match="c/0"):
        await read(first)
    client.backend.changes.clear()
    with pytest.raises(Changed, match="c/0"):
        await transaction.commit()
    assert not client.backend.changes


async def test_a_repeatable_read_takes_nothing_stale_from_the_cache(client, other):
    array = await client.open("slice=0")
    await read(array)
    await write(await other.open(), 3, "slice=0")
    assert await read(StoreTransaction(repeatable_read=True).view(array)) == 3


async def test_it_holds_half_the_budget_at_most():
    async with connect(memory=16 << 20) as client:
        array = await client.create([16, 1 << 20], "uint8", chunks=[1, 1 << 20])
        transaction = StoreTransaction()
        for value in range(12):  # Rewriting takes no more room.
            await write(array, np.uint8(value), "slice=0,1:", transaction)
        with pytest.raises(TooLarge, match="half the memory budget"):
            await write(array, 1, "slice=1:", transaction)
