"""Jobs that share fetches, are cancelled, fail and hang."""

import random
import threading

import numcodecs
import numpy as np
import pytest
import trio
import trio.testing

from arrayfs.core.base.errors import Changed, Damaged, StoreFailed, TimedOut, TooLarge
from arrayfs.core.numeric import regions
from arrayfs.core.runtime.context import FOREGROUND, STREAMING, ReadContext, VersionPins
from arrayfs.core.stores.backend import Transient
from arrayfs.core.stores.sources import Access, open_backend
from tests.core.formats.stores import CountingBackend, under
from tests.core.native.support import no_buffer_left, until
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.mounts import PATIENCE
from tests.support.samples import noise, zarr_objects
from tests.support.servers import Folder

KINDS = {
    "zstd": {},
    "plain": {"compressors": None},
    "shards": {"shards": (192, 256)},
    "blosc": {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc()},
    "rare": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
}


def random_values(shape):
    return np.random.default_rng(0).integers(1, 1 << 16, shape, np.uint16)


def random_region(rng, shape):
    bounds = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
    return tuple(range(*pair, rng.choice([1, 1, 1, 2, 7, 100])) for pair in bounds)


async def read(array, region=None, context=FOREGROUND):
    region = region or regions.whole(array.shape)
    out = np.zeros(regions.shape_of(region), array.dtype)
    await array.read_with(region, out, context)
    return out


class Unreliable(MemoryBackend):
    random = random.Random(0)

    def download(self, key, span):
        if self.random.random() < 0.05:
            raise Transient("busy")
        return super().download(key, span)


@pytest.mark.parametrize(
    ("place", "memory"), [("remote", 1), ("remote", 64), ("local", 1), ("local", 64), ("disk", 2)]
)
async def test_many_readers_get_the_right_values_whatever_the_others_do(tmp_path, place, memory):
    values, objects = random_values((400, 500)), {}
    values[:96, :256] = 0  # These chunks are absent.
    for name, options in KINDS.items():
        objects |= under(name, zarr_objects(values, (96, 128), **options))
    if place == "local":
        Folder(tmp_path).put_all(objects)
    source = tmp_path if place == "local" else Unreliable(objects)
    options = {"cache_dir": str(tmp_path)} if place == "disk" else {}

    async def reader(bucket, arrays, rng):
        for _ in range(15):
            region = random_region(rng, values.shape)
            fresh = ReadContext(since=trio.current_time(), pins=VersionPins())
            context = rng.choice([FOREGROUND, STREAMING, ReadContext(scan=True), fresh])
            with trio.move_on_after(rng.choice([np.inf, rng.random() / 30, rng.random() / 300])):
                out = await read(rng.choice(arrays), region, context)
                np.testing.assert_array_equal(out, values[regions.as_index(region)])
            if rng.random() < 0.3:
                rng.choice([bucket.forget, bucket.drop])(rng.choice([*objects, *KINDS]))

    async def run():
        async with open_paths(source, memory << 20, timeout=60, **options) as paths:
            arrays = [(await paths.node(f"{name}@")).content for name in KINDS]
            async with trio.open_nursery() as nursery:
                for seed in range(12):
                    nursery.start_soon(reader, paths.bucket, arrays, random.Random(seed))
            await until(lambda: paths.bucket.store.source.in_flight == 0)

    with no_buffer_left():
        await run()


class Held(CountingBackend):
    """Answers for chunks only once `released` is set, and finds a route once `routed` is."""

    def __init__(self, objects):
        super().__init__(objects)
        self.released, self.routed, self.asked = (threading.Event() for _ in range(3))
        self.routed.set()

    def route(self, attempt):
        self.asked.set()
        self.routed.wait(PATIENCE)
        return super().route(attempt)

    def download(self, key, span):
        found = super().download(key, span)
        if key.startswith("c/"):
            self.released.wait(PATIENCE)
        return found

    def chunk_requests(self):
        return sum(key.startswith("c/") for key, _ in self.downloads)


@pytest.mark.parametrize("moment", ["never", "route", "reply"])
async def test_readers_share_one_fetch_though_the_first_is_cancelled(moment):
    backend = Held({"c/0": noise(50_000)})
    backend.routed.clear()
    first, results = trio.CancelScope(), []
    async with open_paths(backend) as paths, trio.open_nursery() as nursery:
        folder, cache = paths.bucket.folder("", 0), paths.bucket.engine.cache.native

        async def reader(scope):
            with scope:
                results.append(bytes((await folder.read("c/0", limit=1 << 20)).data))

        nursery.start_soon(reader, first)
        await until(backend.asked.is_set)
        for _ in range(5):
            nursery.start_soon(reader, trio.CancelScope())
        await until(lambda: cache.hits == 5)
        for step, event in ("route", backend.routed), ("reply", backend.released):
            if moment == step:
                first.cancel()
                await until(lambda: first.cancelled_caught)
            event.set()
            await until(backend.chunk_requests)
    assert results == [noise(50_000)] * (6 if moment == "never" else 5)
    assert backend.chunk_requests() == 1


async def test_a_fetch_keeps_its_room_when_its_first_reader_is_cancelled():
    values, first = random_values((2, 400_000)), trio.CancelScope()
    backend = Held(zarr_objects(values, (1, 400_000)))
    # A quarter of the budget is for fetches, which is room for one chunk.
    async with open_paths(backend, 4 << 20) as paths, trio.open_nursery() as nursery:
        array, source = (await paths.node("@")).content, paths.bucket.store.source

        async def reader(row, scope):
            with scope:
                out = await read(array, (range(row, row + 1), range(400_000)))
                np.testing.assert_array_equal(out[0], values[row])

        nursery.start_soon(reader, 0, first)
        await until(backend.chunk_requests)
        for row in 0, 1:
            nursery.start_soon(reader, row, trio.CancelScope())
        await trio.testing.wait_all_tasks_blocked()
        first.cancel()
        await until(lambda: first.cancelled_caught and source.in_flight == 1)
        assert backend.chunk_requests() == 1
        backend.released.set()


async def test_the_limit_of_one_reader_does_not_fail_another():
    backend = Held({"c/0": noise(50_000)})
    async with open_paths(backend) as paths, trio.open_nursery() as nursery:
        folder = paths.bucket.folder("", 0)

        async def modest():
            with pytest.raises(TooLarge):
                await folder.read("c/0", limit=100)

        async def release():
            backend.released.set()

        nursery.start_soon(modest)
        await until(backend.chunk_requests)
        nursery.start_soon(release)
        assert (await folder.read("c/0", limit=1 << 20)).data == noise(50_000)


async def test_readers_share_the_request_that_confirms_the_disk_cache(tmp_path):
    backend, part = Held({"c/0": noise(50_000)}), [range(100, 900)]
    backend.released.set()
    async with open_paths(backend, cache_dir=str(tmp_path)) as paths:
        await (await paths.bucket.folder("", 0).file("c/0")).read_ranges(part, FOREGROUND)
    async with open_paths(backend, cache_dir=str(tmp_path)) as paths:
        file = await paths.bucket.folder("", 0).file("c/0")
        source = paths.bucket.store.source
        before = source.requests
        backend.asked.clear()
        backend.routed.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(file.read_ranges, part, FOREGROUND)
            await until(backend.asked.is_set)
            hits = paths.bucket.engine.cache.native.hits
            nursery.start_soon(file.read_ranges, part, FOREGROUND)
            await trio.testing.wait_all_tasks_blocked()
            backend.routed.set()
        assert (paths.bucket.engine.cache.native.hits - hits, source.requests - before) == (1, 1)


async def test_work_that_nobody_waits_for_stops():
    backend = Held(zarr_objects(random_values((300, 2)), (1, 2)))
    async with open_paths(backend) as paths:
        array, source = (await paths.node("@")).content, paths.bucket.store.source
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read, array)
            await until(backend.chunk_requests)
            nursery.cancel_scope.cancel()
        assert source.in_flight == 0
        started = source.requests
        backend.released.set()
        await read(array, (range(299, 300), range(2)))
        assert source.requests - started < 20  # Some 200 chunks had not been asked for.


@pytest.mark.parametrize(
    ("faults", "error"),
    [
        ({"cut": 1, "ignore_range": True}, StoreFailed),
        ({"status": 503}, StoreFailed),
        ({"stall_body": True}, TimedOut),
        ({"stall_body": True}, trio.TooSlowError),
        ({}, Damaged),
    ],
    ids=["cut", "refused", "stalled", "cancelled", "damaged"],
)
async def test_a_read_that_fails_leaves_no_buffer_behind(module_gcs, faults, error):
    objects = zarr_objects(random_values((8, 50_000)), (1, 50_000))
    module_gcs.put_all(objects | {"c/5/0": noise(50_000)})

    async def run():
        backend = open_backend(module_gcs.source, Access(endpoint=module_gcs.url, anonymous=True))
        async with open_paths(backend, timeout=2 if error is TimedOut else 60) as paths:
            array, source = (await paths.node("@")).content, paths.bucket.store.source
            source.limit_failures(0.2)
            patience = 0.3 if error is trio.TooSlowError else 100
            with module_gcs.faults(**faults), pytest.raises(error), trio.fail_after(patience):
                await read(array)
            await until(lambda: source.in_flight == 0)

    with no_buffer_left():
        await run()


@pytest.mark.parametrize("kind", ["zstd", "plain", "rare"])
@pytest.mark.parametrize("change", ["replaced", "deleted", "created"])
async def test_a_pinned_reader_never_gets_a_second_version_of_a_chunk(kind, change):
    values = random_values((4, 4))
    old, new = (zarr_objects(each, (4, 4), **KINDS[kind]) for each in (values, values // 2))
    (key,) = (key for key in old if old[key] != new[key])
    backend, pinned = MemoryBackend(old), ReadContext(pins=VersionPins())
    if change == "created":
        backend.delete(key)
    async with open_paths(backend) as paths:
        array, row = (await paths.node("@")).content, (range(1), range(4))
        before = await read(array, row, pinned)
        paths.bucket.drop(key)
        np.testing.assert_array_equal(await read(array, row, pinned), before)
        backend.delete(key) if change == "deleted" else backend.put(key, new[key])
        paths.bucket.forget(key)
        with pytest.raises(Changed):
            await read(array, row, pinned)
        after = await read(array, row, ReadContext(pins=VersionPins()))
    np.testing.assert_array_equal(after, values[:1] // 2 * (change != "deleted"))


@pytest.mark.parametrize(
    "options",
    [{}, {"zarr_format": 2, "order": "F"}, {"shards": (260, 110, 200)}],
    ids=["rows", "columns", "shards"],
)
@pytest.mark.parametrize("dtype", ["<u2", ">u4"])
async def test_ranges_of_large_uncompressed_chunks_hold_the_right_values(options, dtype):
    values, rng = random_values((150, 110, 210)).astype(dtype), random.Random(0)
    backend = CountingBackend(zarr_objects(values, (130, 110, 200), compressors=None, **options))
    async with open_paths(backend) as paths:
        array = (await paths.node("@")).content
        assert await read(array, (range(70, 71),) * 3) == values[70, 70, 70]
        assert backend.fetched() < 200_000
        for _ in range(25):
            region = random_region(rng, values.shape)
            out = await read(array, region, rng.choice([FOREGROUND, STREAMING]))
            np.testing.assert_array_equal(out, values[regions.as_index(region)])
            if rng.random() < 0.3:
                paths.bucket.drop("")
