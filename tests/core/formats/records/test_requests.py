"""What is fetched, and in how many requests."""

import gzip
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import trio
import trio.testing

import arrayfs
from arrayfs.core.base.errors import Changed, Denied
from arrayfs.core.base.tasks import gather
from arrayfs.core.io.buffered import BufferedSource
from arrayfs.core.model.records.reader import RecordReader
from arrayfs.core.runtime import jobs
from arrayfs.core.stores.web import WebBackend
from tests.core.formats.records.support import (
    FIXTURES,
    example,
    frame,
    numbers_in,
    objects_of,
    permutation,
    point,
    write_granular,
)
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend

COUNT, SIZE = 600, 40_000


class Counting(MemoryBackend):
    def __init__(self, objects):
        super().__init__(objects)
        self.reads = []
        self.refuses = False

    def download(self, key, span):
        if self.refuses:
            raise Denied("refused")
        data, info = super().download(key, span)
        self.reads.append((key, len(span.within(info.size))))
        return data, info

    def take(self):
        """Requests and bytes by key, since the last call."""
        reads, self.reads, sizes = self.reads, [], Counter()
        for key, size in reads:
            sizes[key] += size
        return Counter(key for key, _ in reads), sizes


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    write_granular(folder := tmp_path_factory.mktemp("d"), COUNT, SIZE)
    return objects_of(folder)


@pytest.fixture
def store(objects):
    return Counting(objects)


async def test_one_value_and_one_column(store):
    async with open_paths(store) as paths:
        await paths.read("d@/records/7/blob.bin")
        assert store.take()[1] == {"d/spec.json": 79, "d/blob.idx": 8 * COUNT, "d/blob.bag": SIZE}
        await paths.read("d@/records/490/blob.bin")
        assert store.take()[0] == {"d/blob.bag": 1}
        await paths.load("d@/shuffle=1/columns/id")
        assert store.take()[0] == {"d/id.idx": 1, "d/id.bag": 1}
        await paths.read("d@/stream.jsonl")
        await paths.node("d@/data.tar")
        assert "d/blob.bag" not in store.take()[0]


async def test_ten_frames_of_a_long_sequence(tmp_path):
    with arrayfs.DatasetWriter(tmp_path, {"frames": "jpg[]"}) as writer:
        writer.append({"frames": [bytes(5000)] * 2000})
    store = Counting(objects_of(tmp_path))
    async with open_paths(store) as paths:
        assert len(await paths.list("d@/records/0/frames")) == 2000
        assert store.take()[1]["d/frames.bag"] <= 64 << 10
        for item in range(700, 710):
            await paths.read(f"d@/records/0/frames/{item}.jpg")
        assert store.take()[1] == {"d/frames.bag": 10 * 5000}


@pytest.mark.parametrize(
    ("view", "memory", "most_requests", "most_bytes"),
    [
        ("slice=:", 256, 60, 1.01),
        ("shuffle=1", 256, COUNT // 3, 1.4),
        ("shuffle=1", 16, COUNT, 1.05),
        ("shuffle=1/shard=0,8", 256, COUNT // 8, 1.05 / 8),
    ],
)
async def test_a_stream_fetches_each_byte_about_once(
    store, view, memory, most_requests, most_bytes
):
    async with open_paths(store, memory=memory << 20) as paths:
        numbers = numbers_in(await paths.read(f"d@/{view}/stream.tar"))
    order = permutation(COUNT, 1) if "shuffle" in view else list(range(COUNT))
    assert numbers == order[:: 8 if "shard" in view else 1]
    requests, sizes = store.take()
    assert requests["d/blob.bag"] <= most_requests
    assert sizes["d/blob.bag"] <= most_bytes * COUNT * SIZE


async def test_the_start_of_a_stream_is_cheap_and_closing_frees_it(store):
    async with open_paths(store) as paths:
        cache = paths.bucket.engine.cache
        with closing(await (await paths.node("d@/shuffle=1/stream.tar")).file().open()) as file:
            await file.read(0, 4096)
            await trio.sleep(0.1)
            held = cache.used
        await trio.sleep(0.05)
        assert cache.used < held
        assert store.take()[1]["d/blob.bag"] < 30 * SIZE


async def test_a_stream_goes_on_after_the_store_has_failed(store):
    async with open_paths(store, memory=16 << 20) as paths:
        with closing(await (await paths.node("d@/shuffle=1/stream.tar")).file().open()) as file:
            data = bytearray(await file.read(0, 1 << 20))
            store.refuses = True
            with pytest.raises(Denied):
                while part := await file.read(len(data), 1 << 20):
                    data += part
            store.refuses = False
            while part := await file.read(len(data), 1 << 20):
                data += part
    assert numbers_in(bytes(data)) == permutation(COUNT, 1)


async def test_a_walk_is_prefetched_in_its_columns(store):
    async with open_paths(store) as paths:
        folder = await paths.node("d@/shuffle=5/records")

        async def visit(position):
            node = await (await folder.lookup(str(position))).lookup("blob.bin")
            (await node.file().open()).close()

        for position in range(10):
            await visit(position)
        await trio.sleep(0.3)
        assert set(store.take()[0]) == {"d/spec.json", "d/blob.idx", "d/blob.bag"}
        store.refuses = True
        for position in range(10, 40):
            await visit(position)


async def test_a_dataset_that_grows_is_never_mixed(tmp_path):
    spec = {"blob": "bytes"}
    with arrayfs.DatasetWriter(tmp_path / "d", spec) as writer:
        for _ in range(3):
            writer.append({"blob": bytes(5000)})
        async with open_paths(tmp_path) as paths:
            opened = await paths.node("d@")
            await opened.content.locate([0])
            writer.append({"blob": b"more"})
            with pytest.raises(Changed):
                await (await opened.lookup("stream.tar")).file().read(0, 100)


async def test_a_server_without_listings(plain_http):
    plain_http.put_all(objects_of(FIXTURES / "granular-0.21.2", "d/000000"))
    async with open_paths(WebBackend(plain_http.url + "/d")) as paths:
        assert numbers_in(await paths.read("@/stream.tar")) == [0, 1, 2, 3, 4]


async def test_a_tfrecord_is_scanned_once():
    store = Counting({"a": b"".join(frame(bytes([n]) * 50_000) for n in range(200))})
    async with open_paths(store, ttl=0) as paths:
        await paths.info("a@")
        assert store.take()[1]["a"] < 1.3 * 200 * 50_000
        assert await paths.read("a@/records/150/value.bin") == bytes([150]) * 50_000
        assert store.take()[1]["a"] == 50_016


async def test_two_engines_do_not_share_the_index_of_a_compressed_tfrecord(tmp_path):
    """The index holds the decompressed file, which reads through the engine that scanned it."""
    (tmp_path / "a").write_bytes(gzip.compress(b"".join(frame(bytes([n]) * 9) for n in range(99))))
    async with open_paths(tmp_path) as first:
        kept = await first.node("a@")
    async with open_paths(tmp_path) as second:
        ours, theirs = (await second.node("a@")).content, kept.content
        assert await second.read("a@/records/98/value.bin") == bytes([98]) * 9
        (our_record,), (their_record,) = await ours.locate([0]), await theirs.locate([0])
        assert our_record.values[0].source is not their_record.values[0].source


async def test_a_stream_reads_its_indexes_at_its_own_priority(tmp_path, monkeypatch):
    write_granular(tmp_path, 50)
    async with open_paths(objects_of(tmp_path)) as paths:
        await paths.info("d@")
        read, priorities = BufferedSource.read_ranges, []

        def recorded(self, ranges, context, *hint):
            priorities.append(context.streaming)
            return read(self, ranges, context, *hint)

        await paths.read("d@/stream.tar")  # This opens every column.
        monkeypatch.setattr(BufferedSource, "read_ranges", recorded)
        assert numbers_in(await paths.read("d@/stream.tar")) == list(range(50))
    assert priorities and all(priorities)


@pytest.mark.parametrize("is_local", [False, True])
async def test_a_shuffled_batch_takes_one_job_for_all_shards(tmp_path, monkeypatch, is_local):
    write_granular(tmp_path / "d", 200, size=2000, shardlen=10)
    async with open_paths(tmp_path if is_local else objects_of(tmp_path / "d")) as paths:
        records, mask = (await paths.node("d@")).content, {"blob": None}
        await records.locate(range(200), mask)
        run, started = jobs.run_job, []
        monkeypatch.setattr(jobs, "run_job", lambda *given: started.append(1) or run(*given))
        numbers = permutation(200, 1)[:50]
        found = await records.read(numbers, mask)
    assert [bytes(each.values[0].data) for each in found] == [
        point(number, 2000)["blob"] for number in numbers
    ]
    assert len(started) == 1


async def test_a_batch_names_the_shard_that_has_changed(tmp_path):
    write_granular(tmp_path / "d", 30, size=2000, shardlen=10)
    async with open_paths(tmp_path) as paths:
        records, mask = (await paths.node("d@")).content, {"blob": None}
        located = await records.locate([25, 5, 15], mask)
        (tmp_path / "d/000001/blob.bag").write_bytes(b"other")
        with pytest.raises(Changed, match=r"000001/blob\.bag"):
            await records.load(located, mask)


@pytest.mark.parametrize("name", ["t.tfrecord@/records/{}/blob.bin", "d@/records/{}/x.npy"])
async def test_values_that_are_opened_at_once_take_turns(tmp_path, monkeypatch, name):
    count, size, memory = 24, 1 << 20, 64 << 20
    blobs = [bytes([number]) * size for number in range(count)]
    frames = [frame(example({"blob": [b"\xff" + blob]})) for blob in blobs]
    (tmp_path / "t.tfrecord").write_bytes(b"".join(frames))
    with arrayfs.DatasetWriter(tmp_path / "d", {"x": "array"}) as writer:
        for blob in blobs:
            writer.append({"x": np.frombuffer(blob, np.uint8)})
    load, loading = RecordReader.load, [0]

    async def counted(self, records, *rest, **options):
        loading.append(loading[-1] + 1)
        await load(self, records, *rest, **options)
        if any(value.data for value in records[0].values):
            await trio.testing.wait_all_tasks_blocked()  # Whoever else has room starts meanwhile.
        loading.append(loading[-1] - 1)

    async with open_paths(tmp_path, memory=memory) as paths:
        paths.root = await paths.node(name.partition("/")[0])
        monkeypatch.setattr(RecordReader, "load", counted)
        read = await gather(paths.read, [name.partition("/")[2].format(n) for n in range(count)])
    assert [data[-size:] for data in read] == blobs
    assert 1 <= max(loading) <= memory // 8 // size
