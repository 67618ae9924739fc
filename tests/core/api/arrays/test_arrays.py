"""`arrayfs.open`, `create` and `transaction`, as users call them."""

import asyncio
import concurrent.futures
import pickle
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
import trio
import zarr

import arrayfs
from tests.core.writing.support import assert_same
from tests.support.docs import examples
from tests.support.mounts import run
from tests.support.samples import ramp, zarr_objects

VALUES = ramp((6, 7, 8))
s_ = np.s_


@pytest.fixture
def array(tmp_path):
    array = arrayfs.create(
        tmp_path / "new/a.zarr", shape=VALUES.shape, dtype="u2", chunks=4, labels=["z", "y", "x"]
    )
    array.write(VALUES)
    return array


INDICES = [
    *(3, s_[-1, ::-2], s_[..., None, 1:5], s_[1, 2, 3], (), s_[4:2], np.int8(2), s_[:, []]),
    *(s_[[4, 0, 1]], s_[:, [1, 1, -2]], s_[2, :, [0, 7]], s_[:, 2, [0, 7]], s_[..., range(3)]),
    *(np.ix_([5, 0, 1], [6, 2]), s_[:, [[6], [0], [1]], [[7, 2]]], s_[:, np.arange(7) % 3 == 0]),
    *(s_[[0, 5, 1], [6, 0, 0]], s_[[0, 5], ::-3, [7, 1]], s_[None, 1:, [0, 5], [7, 1]]),
    *(s_[:, [[0, 1], [6, 5]]], VALUES % 5 == 0, s_[1:, VALUES[0] > 20], s_[VALUES[..., 0] > 99, 3]),
    *(VALUES == 0, s_[[1, 2], ..., [3, 4], 5]),
]


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_indexing_reads_and_writes_as_numpy_does(array, index):
    assert_same(array[index], VALUES[index])
    expected = VALUES.copy()
    expected[index] = array[index] = 9000 + ramp(VALUES[index].shape)
    assert_same(array, expected)


@pytest.mark.parametrize(
    "index", [6, s_[0, 0, 0, 0], [6], [-7], [True], s_[[0, 1], [0, 1, 2]], {"t": 0}], ids=str
)
def test_bad_indices(array, index):
    with pytest.raises(IndexError):
        array[index]


def test_views_as_methods(array):
    assert_same(array[{"x": 2, "z": slice(1, 3)}], VALUES[1:3, :, 2])
    assert array.transpose("x", "z", "y").labels == ("x", "z", "y")
    assert_same(np.transpose(array, (2, 0, 1)), VALUES.transpose(2, 0, 1))
    assert_same(array.T.take([3, 1], "y").shard(1, 2), VALUES.T[4:, [3, 1]])
    assert_same(array.downsample(2, 1, 4, method="stride").cast(np.float32), VALUES[::2, :, ::4])
    assert_same(array.scale(0).box(1, 2).broadcast(2, 8), np.tile(VALUES[1, 2], (2, 1)))
    assert_same(array.window(0, 255), np.minimum(VALUES, 255))
    assert (array.chunks, array.shards, len(array), array.nbytes) == ((4,) * 3, (4,) * 3, 6, 672)
    assert array[0, 0, 1] == 2 and int(array[0, 0, 2]) == 3 and array[0, 0, 1] != 3


def test_labels_may_be_any_text(tmp_path):
    array = arrayfs.create(tmp_path / "a", shape=(2, 3, 4), dtype="u1", labels=["a,b/=", "0", "é"])
    assert array[{"0": 1}].shape == (2, 4)
    assert array.transpose("é", "0", "a,b/=").shape == (4, 3, 2)


def test_a_web_source_is_read_only(module_gcs):
    gcs = module_gcs
    gcs.put_all(zarr_objects(VALUES, (4, 4, 4)), "a")
    with pytest.raises(arrayfs.ReadOnly):
        arrayfs.create(f"{gcs.http_source}/b", shape=1, dtype="u1")
    with arrayfs.transaction() as transaction:
        with pytest.raises(arrayfs.ReadOnly):
            arrayfs.open(f"{gcs.http_source}/a")[0] = 1
        transaction.abort()


def test_values_are_converted_if_they_can_be_held(array):
    array[0, 0, :3] = [1.0, 2, True]
    array[0, 0, 3:5] = np.array([65535.0, -0.0])
    array.cast("float32")[0, 0, 5] = 7.0
    array[0, 1] = array[0, 0]
    assert array[0, 1, :6].read().tolist() == [1, 2, 1, 65535, 0, 7]
    with pytest.raises(arrayfs.BadRequest, match="cannot be held"):
        array[0] = 1.9
    with pytest.raises(OverflowError):
        array[0] = -1
    with pytest.raises(arrayfs.BadRequest, match="broadcast"):
        array[0] = [1, 2]
    with pytest.raises(arrayfs.ReadOnly):
        array.downsample(2, 2, 2)[0] = 1


def test_paths_behind_an_at(array, tmp_path):
    arrayfs.open(f"file://{tmp_path}/new/a.zarr@/slice=z=2/transpose=")[0] = 0
    assert not array[2, :, 0].read().any()
    safetensors.numpy.save_file({"wte.weight": VALUES}, tmp_path / "m.safetensors")
    tensor = arrayfs.open(tmp_path / "m.safetensors@/wte.weight")
    assert_same(tensor[1], VALUES[1])
    with pytest.raises(arrayfs.ReadOnly):
        tensor[0] = 1
    with pytest.raises(arrayfs.BadRequest, match=r"wte\.weight"):
        arrayfs.open(tmp_path / "m.safetensors")
    with pytest.raises(arrayfs.Exists):
        arrayfs.create(tmp_path / "m.safetensors", shape=1, dtype="u1", overwrite=True)
    for missing in "b.zarr", "no/b.zarr":
        with pytest.raises(arrayfs.NotFound):
            arrayfs.open(tmp_path / missing)


def test_reads_see_other_writers_unless_a_ttl_is_given(array, tmp_path):
    patient = arrayfs.open(tmp_path / "new/a.zarr", ttl=600)
    assert array[0, 0, 0] == 1 and patient[0, 0, 0] == 1
    zarr.open_array(tmp_path / "new/a.zarr")[0, 0, 0] = 50
    assert patient[0, 0, 0] == 1 and array[0, 0, 0] == 50
    zarr.open_array(tmp_path / "new/a.zarr")[0, 0, 0] = 55
    array.save(tmp_path / "saved.npy")
    assert np.load(tmp_path / "saved.npy")[0, 0, 0] == 55
    (tmp_path / "link").symlink_to("new")
    arrayfs.open(tmp_path / "link/a.zarr")[0, 0, 0] = 60
    assert patient[0, 0, 0] == 60


def test_on_gcs_with_a_disk_cache(module_gcs, tmp_path):
    gcs = module_gcs
    url, access = f"{gcs.source}/x/a.zarr", {"endpoint": gcs.url, "anonymous": True}
    arrayfs.create(url, shape=VALUES.shape, dtype="u2", chunks=4, **access).write(VALUES)
    cached = arrayfs.open(url, cache_dir=tmp_path / "cache", **access)
    assert_same(cached, VALUES)
    cached[1] = 0
    cached.resize([2, 7, 8])
    assert_same(arrayfs.open(url, **access), VALUES[:2] * [[[1]], [[0]]])
    assert any((tmp_path / "cache").iterdir())


def test_resizing_and_pickling(array):
    part = array[1:, [0, 3], [2, 2]]
    array.resize([8, 7, 8])
    array[7] = 4
    assert_same(pickle.loads(pickle.dumps(part)), VALUES[1:, [0, 3], [2, 2]])
    assert pickle.loads(pickle.dumps(array))[6:, 0, 0].read().tolist() == [0, 4]
    with pytest.raises(arrayfs.BadRequest, match="view"):
        array[1:].resize([1, 1, 1])


def test_futures_take_a_copy_of_the_values(array):
    row, pending = np.zeros((7, 8), "u2"), []
    for number in range(6):
        row[...] = number
        pending.append(array[number].write(row, wait=False))
    assert not concurrent.futures.wait(pending, 60).not_done
    assert array[:, 6, 7].read(wait=False).result().tolist() == list(range(6))


def test_a_callback_that_waits_fails_rather_than_hangs(array):
    release, outcome = threading.Event(), concurrent.futures.Future()
    slow = arrayfs.computed(lambda _: [release.wait(60)], shape=[1], dtype=bool, chunks=[1])

    def callback(_):
        try:
            array.read()
        except arrayfs.BadRequest as error:
            outcome.set_result(error)

    slow.read(wait=False).add_done_callback(callback)
    release.set()
    assert "callback" in str(outcome.result(60))


@pytest.mark.parametrize("run_loop", [trio.run, lambda main: asyncio.run(main())])
def test_awaiting(tmp_path, run_loop):
    async def main():
        array = await arrayfs.create(tmp_path / "a", shape=4, dtype="u1", wait=False)
        await array.write(1, wait=False)
        async with arrayfs.transaction():
            array[0].write(7, wait=False)
            assert await array[0].read(wait=False) == 7
        await array.resize([5], wait=False)
        with pytest.raises(arrayfs.NotFound):
            await arrayfs.open(tmp_path / "b", wait=False)
        return await (await arrayfs.open(tmp_path / "a", wait=False)).read(wait=False)

    assert run_loop(main).tolist() == [7, 1, 1, 1, 0]


def test_a_block_is_a_transaction_for_its_own_thread(array):
    with concurrent.futures.ThreadPoolExecutor(1) as pool, arrayfs.transaction() as transaction:
        for value in range(20):
            array[0].write(value, wait=False)
        assert array[0, 0, 0] == 19
        assert pool.submit(array[0, 0, 0].read).result() == 1
        pool.submit(array[1].write, 5, transaction=transaction).result()
    assert array[:3, 0, 0].read().tolist() == [19, 5, VALUES[2, 0, 0]]
    with pytest.raises(arrayfs.BadRequest, match="ended"):
        array.write(1, transaction=transaction)


def test_a_failure_aborts(array):
    with pytest.raises(KeyError), arrayfs.transaction():
        array[0] = 0
        raise KeyError
    with pytest.raises(arrayfs.BadRequest, match="nothing was committed"), arrayfs.transaction():
        array[0] = 0
        array[1].write([1, 2], wait=False).exception()
    assert_same(array, VALUES)


def test_counting_with_repeatable_reads(array):
    def add_one(_):
        while True:
            try:
                with arrayfs.transaction(atomic=True, repeatable_read=True):
                    array[0, 0, 0] = array[0, 0, 0].read() + 1
                return
            except arrayfs.Changed:
                pass

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(add_one, range(12)))
    assert array[0, 0, 0] == 13


LEAVING = """
import multiprocessing, sys
import arrayfs

array = arrayfs.open(sys.argv[1])
array[0] = 10
child = multiprocessing.get_context("fork").Process(target=lambda: array[1].write(11, wait=False))
child.start()
child.join()
array[2:].write(12, wait=False)
array[0].write([1, 2], wait=False)
array[0].write([1, 2, 3], wait=False).exception()
assert "pyfuse3" not in sys.modules
"""


def test_writes_outlast_the_main_thread_and_failures_are_told(array, tmp_path):
    result = run(
        sys.executable, "-W", "ignore", "-c", LEAVING, tmp_path / "new/a.zarr", check=False
    )
    (told,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "nobody waited for" in told and "(2,)" in told
    assert array[:, 6, 7].read().tolist() == [10, 11, 12, 12, 12, 12]


@pytest.mark.parametrize("page", ["python.md", "writing.md"])
def test_the_examples_of_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples(page, "python"))
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("chunk", ["c/0/0", "0/0"])
def test_overwriting_clears_what_a_killed_mount_left_of_a_new_array(tmp_path, chunk):
    (tmp_path / chunk).parent.mkdir(parents=True)
    (tmp_path / chunk).write_bytes(b"left")
    (tmp_path / "arrayfs-creating.json").write_text('{"version": 1}\n')
    array = arrayfs.create(tmp_path, shape=(2, 2), dtype="uint8", overwrite=True)
    assert not array.read().any()
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["zarr.json"]
