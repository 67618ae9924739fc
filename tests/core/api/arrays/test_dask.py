"""Dask, on a cluster of three worker processes."""

import os
import sys

import dask
import dask.array as da
import distributed
import numpy as np
import pytest

import arrayfs
import arrayfs.dask
from tests.core.api.support import by_tensorstore, copy, noise, reach
from tests.support.docs import examples
from tests.support.environment import refusing_address

VALUES = noise((50, 37))


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=3, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def create(url, **options):
    return arrayfs.create(url, shape=VALUES.shape, dtype=VALUES.dtype, **options)


def test_blocks_follow_the_chunks_of_a_view_and_each_is_read_once(client, gcs):
    array = create(f"{gcs.source}/a", chunks=(8, 10), **reach(gcs))
    array.write(VALUES)
    lazy = array[3:].T.to_dask(chunks=(15, 8))
    assert lazy.chunks == ((20, 17), (5, 8, 8, 8, 8, 8, 2))
    gcs.log()
    np.testing.assert_array_equal(lazy.compute(), VALUES[3:].T)
    assert list(gcs.reads("a/c/").values()) == [1] * 28
    processes = lazy.map_blocks(lambda block: np.full(block.shape, os.getpid()), dtype=int)
    assert len(set(processes.compute().flat) - {os.getpid()}) > 1
    array[:] = 1
    assert array.to_dask().sum().compute() == VALUES.size


@pytest.mark.parametrize("layout", [{"chunks": (8, 10)}, {"chunks": (4, 5), "shards": (8, 10)}])
def test_misaligned_blocks_store_each_object_once_without_reading_it(client, gcs, layout):
    array = create(f"{gcs.source}/a", **layout, **reach(gcs))
    gcs.log()
    array.write(da.from_array(VALUES, chunks=(7, 13)))
    requests = [r for r in gcs.log() if r.key.startswith("a/c/")]
    assert {r.kind for r in requests} == {"write"}
    assert len(requests) == len({r.key for r in requests}) == 28
    np.testing.assert_array_equal(array, VALUES)


def test_stores_are_deferred_and_go_through_views(client, tmp_path):
    array = create(tmp_path / "a", chunks=8)
    jobs = [
        arrayfs.dask.store(da.from_array(VALUES[:21].T, chunks=6), array[:21].T, compute=False),
        arrayfs.dask.store(da.from_array(VALUES[21], chunks=5), array[21:], compute=False),
    ]
    assert not array.read().any()
    dask.compute(*jobs)
    expected = np.concatenate([VALUES[:21], np.broadcast_to(VALUES[21], (29, 37))])
    np.testing.assert_array_equal(by_tensorstore(tmp_path / "a").read().result(), expected)
    array[4, 4] = array.to_dask().max()
    assert array[4, 4] == expected.max()
    assert array[:0].to_dask().compute().shape == (0, 37)
    array[:0] = da.zeros((0, 37))


def test_what_cannot_be_stored_is_refused_before_any_work(tmp_path):
    array = create(tmp_path / "a")
    with pytest.raises(arrayfs.BadRequest, match="do not fit"):
        array.write(da.zeros((3, 3)))
    with pytest.raises(arrayfs.ReadOnly):
        array.downsample(2, 2).write(da.zeros(()))
    with pytest.raises(arrayfs.BadRequest, match="transaction"), arrayfs.transaction():
        array.write(da.zeros(()))
    with pytest.raises(arrayfs.BadRequest, match="chunks must be"):
        array.to_dask((0, 1))


def test_copy_runs_on_the_workers_and_resumes(client, gcs, tmp_path, monkeypatch):
    monkeypatch.setenv("ARRAYFS_MEMORY", "")
    create(tmp_path / "a", chunks=8).write(VALUES)
    monkeypatch.chdir(tmp_path)
    words = ["a@/cast=float32", f"{gcs.source}/b", "--chunks", "10", *gcs.flags]
    words += ["--scheduler", client.scheduler.address]
    with gcs.faults(match="^b/c/4/3", status=403), pytest.raises(arrayfs.Denied, match="b/c/4/3"):
        copy(*words)
    with distributed.get_task_stream(client) as stream:
        copy(*words)
    assert any(task["key"].startswith("arrayfs-copy") for task in stream.data)
    np.testing.assert_array_equal(arrayfs.open(words[1], **reach(gcs)), VALUES.astype("f4"))


def test_a_missing_scheduler_or_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ARRAYFS_MEMORY", "")
    monkeypatch.setattr("arrayfs.core.api.copying.runners._CONNECT_SECONDS", 0.1)
    array = create(tmp_path / "a")
    with refusing_address() as nowhere, pytest.raises(arrayfs.BadRequest, match="no Dask sched"):
        copy(tmp_path / "a", tmp_path / "b", "--scheduler", f"tcp://{nowhere}")
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with pytest.raises(ImportError, match=r"arrayfs\[dask\]"):
        array.to_dask()


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrayfs.create("vol.zarr", shape=(4, 6, 8), dtype="uint16").write(noise((4, 6, 8)))
    with dask.config.set(scheduler="threads"):
        exec(examples("scale-out.md", "python")[0], {})
    assert abs(arrayfs.open("centred.zarr").read().mean()) < 1e-3


def test_an_array_is_stored_into_itself_only_where_each_read_comes_first(tmp_path):
    array = create(tmp_path / "a", chunks=(10, 20))
    array.write(VALUES)
    x = array.to_dask(chunks=1)
    reopened = arrayfs.open(tmp_path / "a")[::-1].to_dask(chunks=1)
    for values in (x[::-1], reopened, da.roll(x, 10, axis=0)):
        with pytest.raises(arrayfs.ArrayfsError, match="store it in another array"):
            array.write(values)
    np.testing.assert_array_equal(array, VALUES)

    array.write(x + 1)
    expected = VALUES + 1
    array.write(x + array[:1].to_dask(chunks=1))
    expected = expected + expected[:1]
    array.write(x - x.max())
    expected = expected - expected.max()
    array.write(da.roll(x, 1, axis=0))
    expected = np.roll(expected, 1, axis=0)
    array[:20] = x[30:][::-1]
    expected[:20] = expected[30:][::-1]
    np.testing.assert_array_equal(array, expected)
