"""The disk cache, in process: any ranges, generations, damage, size, and a failing disk."""

import gzip
import hashlib
import math
import os
import random
import shutil
import signal
import sqlite3
import stat
import struct
import subprocess
import sys
import zlib
from contextlib import asynccontextmanager, closing
from functools import partial

import numpy as np
import pytest
import trio

from arrayfs.core.base import trace
from arrayfs.core.base.errors import BadRequest, Changed, Denied, TooLarge
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.io.objects import Objects
from arrayfs.core.runtime.context import FOREGROUND, ReadContext
from arrayfs.core.runtime.engine import open_engine
from arrayfs.core.stores.backend import Span
from arrayfs.core.stores.disk import index
from arrayfs.core.stores.disk.cache import DiskCache
from arrayfs.core.stores.gcs import GcsBackend
from arrayfs.core.stores.local import LocalBackend
from arrayfs.core.stores.store import Store
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.mounts import run
from tests.support.samples import noise, zarr_objects


@asynccontextmanager
async def cached(backend, folder, size=64 * MiB):
    store = Store(backend, 20, DiskCache(backend, str(folder), size))
    try:
        yield store
    finally:
        await store.disk.close()


async def read_since(store, key, since, context=FOREGROUND):
    """The disk may answer with a version that the store confirmed at `since` or later."""
    async with open_engine(MiB) as engine:
        return await Objects(engine, store, "test").read(key, Span(), MiB, since, context)


def extent_files(folder):
    return sorted(folder.glob("arrayfs-v1/??/*"))


def disk_bytes(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


def gcs_backend(gcs, root=""):
    return GcsBackend(gcs.bucket, root, gcs.url, True, None)


async def test_random_reads_of_changing_objects_match_a_model(tmp_path):
    dice, backend, model = random.Random(0), MemoryBackend(), {}
    hits = 0
    for _ in range(4):
        async with cached(backend, tmp_path, 3 * MiB) as store:
            for _ in range(100):
                key = dice.choice("abc")
                if key not in model or dice.random() < 0.05:
                    model[key] = dice.randbytes(dice.choice([0, 5, 300_000, 1_500_000]))
                    backend.put(key, model[key])
                start = dice.randrange(len(model[key]) + 10)
                span = dice.choice(
                    [Span(), Span(-start - 1), Span(start, start + dice.randrange(400_000))]
                )
                pinned = await store.stat(key) if dice.random() < 0.5 else None
                fetched = await store.read(key, span, pinned=pinned)
                assert bytes(fetched.data) == model[key][span.start : span.stop]
                assert fetched.info == await store.stat(key)
            assert store.disk.status().errors == store.disk.status().damaged == 0
            hits += store.disk.status().hit_bytes
        assert disk_bytes(tmp_path) <= 3 * MiB
    assert hits > 5 * MiB


async def test_other_bounds_after_a_restart_fetch_only_what_is_missing(tmp_path):
    data = noise(MiB)
    backend = MemoryBackend({"a": data})
    async with cached(backend, tmp_path) as store:
        info = await store.stat("a")
        for start in range(0, 900_000, 100_000):
            await store.read("a", Span(start, start + 100_000), pinned=info)
    async with cached(backend, tmp_path) as store:
        assert (await store.read("a", Span(7, 777_777), pinned=info)).data == data[7:777_777]
        assert store.source.fetched_bytes == 0
        assert (await store.read("a")).data == data
        assert store.source.fetched_bytes == MiB - 900_000
        with pytest.raises(TooLarge):
            await store.read("a", limit=100)


async def test_a_changed_or_deleted_object_is_not_served(tmp_path):
    backend = MemoryBackend({"a": b"old bytes", "b": b"doomed"})
    async with cached(backend, tmp_path) as store:
        old = (await store.read("a", Span(0, 3))).info
        await store.read("b")
    backend.put("a", b"new bytes")
    backend.delete("b")
    async with cached(backend, tmp_path) as store:
        with pytest.raises(Changed):
            await store.read("a", pinned=old)
        assert (await read_since(store, "a", -np.inf)).data == b"new bytes"
        assert await read_since(store, "b", -np.inf) is None
    assert len(extent_files(tmp_path)) == 1


async def test_what_the_store_refuses_a_mount_is_not_served_from_the_cache(gcs, tmp_path):
    gcs.put("secret", b"abc")
    async with open_paths(gcs_backend(gcs), cache_dir=str(tmp_path)) as paths:
        assert await paths.read("secret") == b"abc"
    async with open_paths(gcs_backend(gcs), cache_dir=str(tmp_path)) as paths:
        await paths.list()  # It may list, and so learns the generation.
        with gcs.faults(match="secret", status=403), pytest.raises(Denied):
            await paths.read("secret")


async def test_access_is_confirmed_once_an_object_and_without_data(gcs, tmp_path):
    gcs.put("a", data := noise(MiB))
    for _ in range(2):
        gcs.stats()
        backend = gcs_backend(gcs)
        async with cached(backend, tmp_path) as store:
            info = await store.stat("a")
            gcs.log()
            for at in range(0, MiB, 256 * KiB):
                fetched = await store.read("a", Span(at, at + 256 * KiB), pinned=info)
                assert fetched.data == data[at : at + 256 * KiB]
    assert gcs.reads() == {"a": 1} and not gcs.stats()["bytes"]


async def test_the_same_url_at_another_endpoint_is_another_source(tmp_path):
    backend = MemoryBackend({"a": b"abc"})
    for backend.realm in ("http://one?secret", "http://two"):
        async with cached(backend, tmp_path) as store:
            await store.read("a", pinned=await store.stat("a"))
            assert store.disk.status().hit_bytes == 0
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.glob("*/index*"))


def flip(files):
    data = bytearray(files[0].read_bytes())
    data[len(data) // 2] ^= 1
    files[0].write_bytes(data)


def swap(files):
    first, second = (path.read_bytes() for path in files)
    files[0].write_bytes(second)
    files[1].write_bytes(first)


DAMAGE = {
    "flipped": flip,
    "swapped": swap,
    "cut": lambda files: files[0].write_bytes(b"x"),
    "deleted": lambda files: files[0].unlink(),
    "index": lambda files: (files[0].parents[1] / "index.sqlite").write_bytes(noise(20_000)),
    "folder": lambda files: shutil.rmtree(files[0].parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_fetched_again_and_mended(tmp_path, damage, caplog):
    objects = {"a": noise(300_000, 1), "b": noise(300_000, 2)}
    backend = MemoryBackend(objects)
    for round in range(4):
        async with cached(backend, tmp_path) as store:
            for key, data in objects.items():
                assert (await store.read(key)).data == data
        if round == 0:
            DAMAGE[damage](extent_files(tmp_path))
        if round in (1, 3):
            assert bool(store.source.fetched_bytes) == (round == 1)
    assert ("is damaged" in caplog.text) == (damage not in ("deleted", "folder"))


async def test_clearing_under_a_running_store(tmp_path):
    async with cached(MemoryBackend({"a": b"abc"}), tmp_path) as store:
        await store.read("a")
        index.open_disk(str(tmp_path)).clear()
        assert [(await store.read("a")).data for _ in range(2)] == [b"abc"] * 2
        assert (
            store.source.fetched_bytes,
            store.disk.status().hit_bytes,
            store.disk.status().errors,
        ) == (6, 3, 0)


async def test_the_least_recently_used_goes_first_and_files_are_private(tmp_path):
    backend = MemoryBackend({str(n): noise(500 * KiB, n) for n in range(20)})
    async with cached(backend, tmp_path / "cache", 4 * MiB) as store:
        for number in range(1, 20):
            await store.read("0")
            await store.read(str(number))
            assert disk_bytes(tmp_path) <= 4 * MiB
        assert store.source.fetched_bytes == 20 * 500 * KiB
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))
        await store.disk.resize(2 * MiB)
        assert disk_bytes(tmp_path) <= 2 * MiB


@pytest.mark.parametrize("action", ["read", "write"])
async def test_a_disk_that_hangs_is_left_alone(tmp_path, monkeypatch, caplog, action):
    backend = MemoryBackend({"a": b"abc", "b": b"abc"})
    async with cached(backend, tmp_path) as store:
        await store.read("a")
    # Opening a named pipe waits for its other end.
    key, pipe = ("a", "01/1") if action == "read" else ("b", "02/2")
    pipe = tmp_path / "arrayfs-v1" / pipe
    pipe.parent.mkdir(exist_ok=True)
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    monkeypatch.setattr(index, "TIMEOUT_SECONDS", 1)
    async with cached(backend, tmp_path) as store:
        try:
            assert [(await store.read(key)).data for _ in range(20)] == [b"abc"] * 20
            assert store.disk.status().errors == 1 and store.disk.status().is_suspended
            assert "it does not answer; reads go to the store" in caplog.text
        finally:
            os.close(os.open(pipe, os.O_RDWR))


def test_a_full_disk_fails_no_read(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "big").write_bytes(data := noise(6 * MiB))
    script = 'mount -t tmpfs -o size=1M none cache && "$0" -m arrayfs cat big --cache-dir cache'
    result = run("unshare", "-rm", "sh", "-c", script, sys.executable, cwd=tmp_path, text=False)
    assert result.stdout == data
    assert b"cannot write the disk cache" in result.stderr


def test_a_wrong_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "arrayfs-v1").symlink_to("/")
    for folder in (tmp_path / "file", tmp_path / "file/below", tmp_path):
        with pytest.raises(BadRequest, match=r"cannot use the cache .*[Nn]ot a"):
            index.open_disk(str(folder))


CHURN = """
import random, sys, trio
from arrayfs.core.stores.disk.cache import DiskCache
from arrayfs.core.stores.store import Store
from arrayfs.core.stores.backend import Span
from arrayfs.core.stores.local import LocalBackend

async def churn():
    backend = LocalBackend(".")
    store = Store(backend, 20, DiskCache(backend, "cache", 4 << 20))
    data, dice = open("big", "rb").read(), random.Random(sys.argv[1])
    for turn in range(10**5):
        start = dice.randrange(len(data))
        fetched = await store.read("big", Span(start, start + 200_000))
        assert fetched.data == data[start : start + 200_000]
        if turn == 60:
            print(store.disk.status().hit_bytes > 0, store.disk.status().errors, flush=True)

trio.run(churn)
"""


def test_several_processes_that_are_killed_leave_a_sound_cache(tmp_path):
    (tmp_path / "big").write_bytes(data := noise(8 * MiB))
    processes = [
        subprocess.Popen([sys.executable, "-c", CHURN, seed], cwd=tmp_path, stdout=subprocess.PIPE)
        for seed in "123"
    ]
    try:
        assert [process.stdout.readline() for process in processes] == [b"True 0\n"] * 3
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert [process.returncode for process in processes] == [-signal.SIGKILL] * 3
    assert disk_bytes(tmp_path / "cache") <= 4 * MiB
    with closing(sqlite3.connect(tmp_path / "cache/arrayfs-v1/index.sqlite")) as rows:
        counted = {str(extent) for (extent,) in rows.execute("SELECT id FROM extents")}
    assert {f.name for f in extent_files(tmp_path / "cache") if f.stat().st_size} <= counted

    async def reread():
        async with open_paths(tmp_path, cache_dir=str(tmp_path / "cache")) as paths:
            assert await paths.read("big") == data
            assert paths.bucket.store.source.fetched_bytes <= len(data)
            assert paths.bucket.store.disk.status().errors == 0

    trio.run(reread)


async def test_a_slab_too_large_for_memory_spills_and_survives_a_restart(module_gcs, tmp_path):
    gcs = module_gcs
    values = np.frombuffer(noise(24 * MiB), np.uint8).reshape(8, 1536, 2048)
    gcs.put_all(zarr_objects(values, (8, 256, 256)), "spill/v")
    options = {"memory": 16 * MiB, "cache_dir": str(tmp_path)}
    gcs.log()
    async with open_paths(gcs_backend(gcs), **options) as paths:
        assert await paths.read("spill/v@/data.raw", MiB) == values.tobytes()
        assert paths.bucket.store.disk.status().hit_bytes > 0
    assert list(gcs.reads("spill/v/c/").values()) == [1] * 48
    async with open_paths(gcs_backend(gcs, "spill/"), **options) as paths:
        assert await paths.read("v@/data.raw", MiB) == values.tobytes()
        assert paths.bucket.store.source.fetched_bytes == 0


async def test_a_content_encoding_is_remembered(module_gcs, tmp_path):
    values = np.arange(1, 101)
    for key, data in zarr_objects(values, (50,), compressors=None).items():
        module_gcs.put(f"packed/{key}", gzip.compress(data), encoding="gzip")
    for _ in range(2):
        async with open_paths(gcs_backend(module_gcs), cache_dir=str(tmp_path)) as paths:
            np.testing.assert_array_equal(await paths.load("packed@"), values)
    assert paths.bucket.store.source.fetched_bytes == 0


async def test_a_confirmation_lasts_as_long_as_the_reader_allows(tmp_path):
    backend = MemoryBackend({"a": b"old"})
    async with cached(backend, tmp_path) as store:
        before = trio.current_time() - 1
        assert not (await store.read("a")).from_disk
        backend.put("a", b"new")
        fetched = await read_since(store, "a", before)
        assert (fetched.data, fetched.from_disk, store.source.requests) == (b"old", True, 1)
        assert (await store.read("a")).data == b"new"
        backend.put("a", b"newer")
        store.reader.forget("a")
        assert (await read_since(store, "a", before)).data == b"newer"


async def test_memory_does_not_make_what_the_disk_served_any_younger(tmp_path):
    backend = MemoryBackend({"a": b"old"})
    async with open_paths(backend, cache_dir=str(tmp_path)) as paths:
        await paths.bucket.store.read("a")
        backend.put("a", b"new")
        await trio.sleep(0.01)
        for since, data in [(-math.inf, b"old"), (trio.current_time(), b"new")]:
            fetched = await paths.bucket.objects.read("a", Span(), MiB, since, ReadContext())
            assert fetched.data == data


async def test_only_a_request_counts_as_a_download_and_the_trace_shows_each_step(tmp_path):
    async with cached(MemoryBackend({"a": b"abc"}), tmp_path) as store:
        for expected in ({"disk read", "fetch", "disk write"}, {"disk read"}):
            downloads = []
            context = ReadContext(on_download=partial(downloads.append, True))
            with trace.recording() as recorder:
                await read_since(store, "a", -math.inf, context)
            names = {event["name"] for event in recorder.document()["traceEvents"]}
            assert names & {"disk read", "fetch", "disk write"} == expected
            assert len(downloads) == ("fetch" in expected)


async def test_many_chunks_are_all_on_the_disk_when_their_read_returns(tmp_path):
    values = np.arange(1, 601)
    backend = MemoryBackend({f"v/{k}": data for k, data in zarr_objects(values, (2,)).items()})
    for _ in range(2):
        async with open_paths(backend, cache_dir=str(tmp_path)) as paths:
            np.testing.assert_array_equal(await paths.load("v@"), values)
            assert sum(bool(path.stat().st_size) for path in extent_files(tmp_path)) == 301
    assert paths.bucket.store.source.fetched_bytes == 0


VERSION_1 = """
PRAGMA journal_mode = WAL;
CREATE TABLE extents (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB, realm TEXT, start INTEGER, stop INTEGER,
    generation BLOB, size INTEGER, mtime_ns INTEGER, gzipped INTEGER,
    checksums BLOB, charged INTEGER, used REAL
);
CREATE TABLE totals (charged INTEGER, capacity INTEGER);
INSERT INTO totals VALUES (0, NULL);
PRAGMA user_version = 1;
"""


@pytest.mark.parametrize("key", ["plain", "it's", "'both\"", "a\\b\t\n\r\x7f", "größe/日本"])
async def test_the_released_format_is_read_and_written(tmp_path, key):
    data = noise(700_000)
    backend = MemoryBackend({key: data})
    info = await Store(backend, 20).stat(key)
    name = backend.locate(key).encode()
    realm = hashlib.sha256(ascii(backend.realm).encode()).hexdigest()[:32]
    seed = zlib.crc32(ascii((name, realm, info.generation, info.size, False)).encode())

    def row(start, stop):
        sums = b""
        for at in range(start, stop, 256 * KiB):
            block = struct.pack("<Q", at) + data[at : min(stop, at + 256 * KiB)]
            sums += struct.pack("<I", zlib.crc32(block, seed))
        return name, realm, start, stop, info.generation.encode(), info.size, 0, sums

    columns = "name, realm, start, stop, generation, size, gzipped, checksums"
    (folder := tmp_path / "arrayfs-v1/3f").mkdir(parents=True)
    (folder / "127").write_bytes(data[5:600_000])
    with closing(sqlite3.connect(folder.parent / "index.sqlite", isolation_level=None)) as rows:
        rows.executescript(VERSION_1)
        rows.execute(
            f"INSERT INTO extents (id, {columns}) VALUES (127{', ?' * 8})", row(5, 600_000)
        )
    async with cached(backend, tmp_path) as store:
        assert (await store.read(key, Span(300_000))).data == data[300_000:]
        assert store.source.fetched_bytes == 100_000
    with closing(sqlite3.connect(folder.parent / "index.sqlite")) as rows:
        found = rows.execute(f"SELECT {columns} FROM extents ORDER BY id").fetchall()
    assert found == [row(5, 600_000), row(600_000, 700_000)]
    assert (folder.parent / "00/128").read_bytes() == data[600_000:]


FORKING = """
import os, trio
from arrayfs.core.stores.disk.cache import DiskCache
from arrayfs.core.stores.local import LocalBackend
from arrayfs.core.stores.store import Store

def new_store():
    backend = LocalBackend("data")
    return Store(backend, 20, DiskCache(backend, "cache", 4 << 20))

store = new_store()
trio.run(store.read, "a")
(to_parent, to_child) = os.pipe(), os.pipe()
if not os.fork():
    store = new_store()
    trio.run(store.read, "b")
    os.write(to_parent[1], b"x")
    os.read(to_child[0], 1)
    trio.run(store.read, "c")
    os._exit(store.disk.status().errors)
os.read(to_parent[0], 1)
trio.run(store.disk.close)
print(os.path.exists("cache/arrayfs-v1/index.sqlite-wal"))
os.write(to_child[1], b"x")
print(os.wait()[1], store.disk.native.usage()[2])
"""


def test_a_forked_child_holds_its_own_locks_on_the_index(tmp_path):
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / "data" / name).write_text(name)
    assert run(sys.executable, "-c", FORKING, cwd=tmp_path).stdout.split() == ["True", "0", "3"]


async def test_readers_that_give_up_at_any_stage_do_not_harm_the_others(tmp_path):
    (tmp_path / "a").write_bytes(data := noise(6 * MiB))

    async def read_some(store, dice):
        info = await store.stat("a")
        for _ in range(60):
            start = dice.randrange(len(data))
            span = Span(start, start + dice.choice([100, 20_000, 900_000]))
            with trio.move_on_after(dice.choice([math.inf, dice.random() / 200])):
                fetched = await store.read("a", span, pinned=dice.choice([info, None]))
                assert fetched.data == data[span.start : span.stop]

    async with cached(LocalBackend(str(tmp_path)), tmp_path / "cache", 5 * MiB) as store:
        async with trio.open_nursery() as nursery:
            for seed in range(16):
                nursery.start_soon(read_some, store, random.Random(seed))
        assert store.disk.status().errors == store.disk.status().damaged == 0
        assert store.source.in_flight == 0
