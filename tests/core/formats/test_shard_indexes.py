"""The indexes of zarr and precomputed shards: damaged ones, large ones, and many chunks."""

import io
import struct
import sys
import zipfile

import numpy as np
import pytest

from arrayfs.core.base.errors import Damaged
from arrayfs.core.formats.zarr import shard_index
from arrayfs.core.formats.zarr.sharding import ABSENT, ShardCodec
from arrayfs.core.numeric.regions import whole
from arrayfs.core.runtime.context import FOREGROUND
from tests.core.formats.stores import load
from tests.core.formats.test_precomputed import sharding, volume, written
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.samples import chunk_grid, ramp, tensorstore_objects, with_metadata, zarr_objects

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def shards(chunks, *codecs, index=(BYTES, {"name": "crc32c"})):
    settings = {"chunk_shape": chunks, "codecs": codecs or [BYTES], "index_codecs": index}
    return {"name": "sharding_indexed", "configuration": settings}


def sharded(values, shape, codec, at=...):
    metadata = chunk_grid(*shape) | {"codecs": [codec]}
    return tensorstore_objects(values[at], "zarr3", metadata, at, values.shape)


@pytest.mark.parametrize(
    ("offset", "length", "cause"),
    [
        (90, 8, r"chunk \(1, 1\) at bytes 90 to 98, past the shard's end at 96"),
        (ABSENT, 8, "past the shard's end"),
        (8, ABSENT, "past the shard's end"),
        (1 << 63, 1 << 63, "past the shard's end"),
        (0, 0, r"chunk \(1, 1\) a size of 0 bytes"),
    ],
)
async def test_a_damaged_entry_spoils_only_its_chunk(offset, length, cause):
    values = ramp((4, 4))
    objects = sharded(values, (4, 4), shards([2, 2], index=[BYTES]))
    objects["c/0/0"] = objects["c/0/0"][:-16] + struct.pack("<QQ", offset, length)
    np.testing.assert_array_equal(await load(objects, "@/slice=:2"), values[:2])
    with pytest.raises(Damaged, match=f"c/0/0.*{cause}"):
        await load(objects)


@pytest.mark.parametrize(
    ("gap", "size", "cause"),
    [(0, 0, "empty"), (0, 999, "truncated"), (1 << 63, 8, "truncated"), (0, ABSENT, "truncated")],
)
async def test_a_damaged_entry_of_a_minishard(gap, size, cause):
    objects = volume(ramp((16, 4, 4, 1)), sharding=sharding(0, 0, 0))
    shard = bytearray(objects["s/0.shard"])
    np.frombuffer(shard, "<u8")[[-3, -1]] = np.array([gap, size], np.uint64)
    with pytest.raises(Damaged, match=f"0.shard, chunk 1: .*{cause}"):
        await load(objects | {"s/0.shard": bytes(shard)})


@pytest.mark.parametrize("hash", ["identity", "murmurhash3_x86_128"])
async def test_chunk_ids_of_more_than_60_bits(hash):
    values, start = ramp((3, 3, 3, 1)) + 1, (1 << 21) - 3
    scale = {"size": [1 << 21] * 3, "chunk_size": [1, 1, 1], "sharding": sharding(1, 9, 54, hash)}
    objects, _ = written(values, np.s_[start:, start:, start:], **scale)
    np.testing.assert_array_equal(
        await load(objects, f"@/slice={start}:,{start}:,{start}:"), values
    )


async def test_a_large_index_is_checked_once_for_each_version(monkeypatch):
    checks, decode = [], ShardCodec.decode_index
    monkeypatch.setattr(ShardCodec, "decode_index", lambda *a: checks.append(1) or decode(*a))
    values = ramp((128, 128)) + 1
    backend = MemoryBackend(sharded(values, values.shape, shards([1, 1]), np.s_[:4]))
    async with open_paths(backend) as paths:
        for row in range(3):
            np.testing.assert_array_equal(await paths.load(f"@/slice={row}"), values[row])
            paths.bucket.forget("c/0/0")
        assert not (await paths.load("@/slice=5")).any()
        assert len(checks) == 1
        backend.put("c/0/0", sharded(values, values.shape, shards([1, 1]), np.s_[6:7])["c/0/0"])
        paths.bucket.forget("c/0/0")
        np.testing.assert_array_equal(await paths.load("@/slice=6"), values[6])
        assert len(checks) == 2


@pytest.mark.parametrize("method", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
async def test_indexes_that_fill_their_gate_are_read_in_turn(monkeypatch, method):
    reading, counts, read = [], [], shard_index._read

    async def counted(*arguments):
        reading.append(1)
        counts.append(len(reading))
        try:
            return await read(*arguments)
        finally:
            reading.pop()

    monkeypatch.setattr(shard_index, "_read", counted)
    values = ramp((6, 1 << 17)) + 1
    objects, path = sharded(values, (1, 1 << 17), shards([1, 1]), np.s_[:, :1]), "@"
    if method is not None:
        with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
            for name, data in objects.items():
                archive.writestr(name, data)
        objects, path = {"a.zip": packed.getvalue()}, "a.zip@"
    async with open_paths(objects, memory=16 << 20) as paths:
        np.testing.assert_array_equal(await paths.load(f"{path}/slice=:,0"), values[:, 0])
    assert set(counts) == {1}


def uneven(side):
    settings = {"kind": "inline", "chunk_shapes": [[[1, side - 2], 2]] * 2}
    grid = {"name": "rectilinear", "configuration": settings}
    objects = zarr_objects(np.zeros((side, side), "uint8"), (side, side))
    return with_metadata(objects, chunk_grid=grid)


KINDS = {
    "shards": lambda n: sharded(ramp((n, n)), (n, n), shards([1, 1])),
    "nested": lambda n: sharded(ramp((n, n)), (n, n), shards([n // 2] * 2, shards([1, 1]))),
    "absent": lambda n: zarr_objects(np.zeros(n * n, "uint8"), (1,)),
    "rectilinear": uneven,
    "precomputed": lambda n: volume(
        ramp((n, n, 1, 1)), chunk_size=[1, 1, 1], sharding=sharding(hash="murmurhash3_x86_128")
    ),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_planning_does_nothing_for_each_chunk(kind):
    calls = []

    def count(frame, event, _):
        # Only this layer is counted, since the event loop's own work depends on timing.
        if "/formats/" in frame.f_code.co_filename or "/model/" in frame.f_code.co_filename:
            calls.append(event)

    async with open_paths(KINDS[kind](32)) as paths:
        array = (await paths.node("@")).content
        region, out = whole(array.shape), np.empty(array.shape, array.dtype)
        await array.read_with(region, out, FOREGROUND)
        sys.setprofile(count)
        try:
            await array.read_with(region, out, FOREGROUND)
        finally:
            sys.setprofile(None)
    assert 0 < len(calls) < 2 * 32 * 32  # A call and its return for each chunk would be more.
