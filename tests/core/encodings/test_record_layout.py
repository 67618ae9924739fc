"""The sizes of streams that are too long to measure record by record."""

import random
from contextlib import closing

import bagz
import numpy as np
import pytest

import arrayfs
from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged
from arrayfs.core.encodings import record_layout
from arrayfs.core.encodings.tar import Tar
from tests.core.formats.records.support import frame
from tests.support.inprocess import open_paths

COUNT = 60
BLOBS = [bytes([number]) * (number % 7 * 256 + number % 2) for number in range(COUNT)]
SPEC = {"é": "bytes", "k" * 120: "jpg", "n": "int", "m": "msgpack", "a": "array", "big": "msgpack"}
SELECT = f"d@/select=é,{'k' * 120},n,m"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SIZED_STREAM_VALUES", 0)
    monkeypatch.setattr(record_layout, "_FEW_RECORDS", 0)
    monkeypatch.setattr(record_layout, "_RUN_RECORDS", 16)
    with arrayfs.DatasetWriter(tmp_path / "d", SPEC, shardlen=25) as writer:
        for number, blob in enumerate(BLOBS):
            values = blob, blob[1:], -(9**number % 2**100), [False] * 45, np.arange(number), blob
            writer.append(dict(zip(SPEC, values, strict=True)))
    for name in "r.bag", "r.bagz":
        with bagz.Writer(str(tmp_path / name)) as bag:
            for blob in BLOBS[1:]:
                bag.write(blob)
    (tmp_path / "r.tfrecord").write_bytes(b"".join(map(frame, BLOBS)))
    return tmp_path


@pytest.mark.parametrize("source", [SELECT, "r.bag@", "r.tfrecord@"])
@pytest.mark.parametrize(
    "view", ["shuffle=1", "slice=50:7:-3", "slice=9:/shuffle=2/shard=1,3/shuffle=3", "take=9,40,9"]
)
async def test_indexes_tell_the_size_and_the_offsets(folder, source, view):
    rng = random.Random(1)
    async with open_paths(folder) as paths:
        whole = await paths.read(f"{source}/{view}/data.tar")
        node = await paths.node(f"{source}/{view}/stream.tar")
        assert node.size == len(whole)
        with closing(await node.file().open()) as file:
            for offset in sorted(rng.sample(range(len(whole)), 20), reverse=True):
                assert await file.read(offset, 5000) == whole[offset : offset + 5000]


@pytest.mark.parametrize("source", ["d@/select=n,a", "d@/select=big", "r.bagz@"])
async def test_no_size_is_guessed(folder, source):
    async with open_paths(folder) as paths:
        assert not (await paths.node(f"{source}/stream.tar")).file().has_size


async def test_a_damaged_index_tells_no_size(folder):
    with (folder / "d/000001/n.idx").open("r+b") as index:
        index.write(b"\xff" * 8)
    async with open_paths(folder) as paths:
        assert not (await paths.node(f"{SELECT}/stream.tar")).file().has_size
        with pytest.raises(Damaged, match="record 25"):
            await paths.read(f"{SELECT}/stream.tar")


async def test_another_shuffle_is_not_measured_again(folder, monkeypatch):
    async with open_paths(folder) as paths:
        inside = await paths.node("r.bag@")
        size = (await (await inside.lookup("shuffle=1")).lookup("stream.tar")).size
        monkeypatch.delattr(Tar, "indexed_sizes")
        assert (await (await inside.lookup("shuffle=2")).lookup("stream.tar")).size == size
