"""Arrays that change under an open handle, and calls that are not waited for."""

import pickle
import shutil

import numpy as np
import pytest
import tensorstore as ts
import zarr

import arrayfs
from arrayfs.core.api.arrays import sources
from tests.core.writing.support import DRIVERS

SHAPE = (6, 2, 2, 1)


def create(path, **options):
    return arrayfs.create(path, **{"shape": SHAPE, "dtype": "i4", "chunks": (2, 2, 2, 1)} | options)


@pytest.mark.parametrize("format", DRIVERS)
@pytest.mark.parametrize("change", [{"dtype": "f4"}, {"chunks": (4, 1, 2, 1)}], ids=str)
def test_a_replaced_array_is_neither_read_nor_written(tmp_path, format, change):
    old = create(tmp_path / "a", format=format)
    old.write(1)
    new = create(tmp_path / "a", format=format, overwrite=True, **change)
    new.write(2)
    for call in old.read, lambda: old.write(3):
        with pytest.raises(arrayfs.Changed, match="open it again"):
            call()
    assert (new == 2).all()


def test_a_deleted_array_gets_no_chunks(tmp_path):
    array = create(tmp_path / "a")
    with pytest.raises(arrayfs.Changed, match="deleted"), arrayfs.transaction():
        array.write(1)
        shutil.rmtree(tmp_path / "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("format", ["zarr3", "zarr2", "n5"])
def test_only_writes_past_a_new_edge_are_refused(tmp_path, format):
    array = create(tmp_path / "a", format=format)
    other = ts.open({"driver": DRIVERS[format], "kvstore": f"file://{tmp_path}/a/"}).result()
    other.resize(exclusive_max=[3, 2, 2, 1]).result()
    if format != "n5":
        zarr.open_array(tmp_path / "a").attrs["note"] = "stored in zarr-python's words"
    array[2::-1] = 1
    with pytest.raises(arrayfs.Changed, match="shrunk"):
        array[[0, 3]] = 2
    assert (arrayfs.open(tmp_path / "a") == 1).all()


def test_the_renamed_edge_of_a_scale_is_not_read_as_zeros(tmp_path):
    array = create(tmp_path / "a.precomputed", shape=(5, 2, 2, 1))
    array.write(1)
    arrayfs.open(tmp_path / "a.precomputed").resize(SHAPE)
    with pytest.raises(arrayfs.Changed, match="size"):
        array.read()


def test_a_view_keeps_its_elements_in_another_process(tmp_path):
    array = create(tmp_path / "a")
    last = pickle.dumps(array[-1])
    array.resize((8, 2, 2, 1))
    sources._opened.clear()
    pickle.loads(last).write(1)
    assert array[:, 0, 0, 0].read().tolist() == [0, 0, 0, 0, 0, 1, 0, 0]
    array.resize((2, 2, 2, 1))
    sources._opened.clear()
    with pytest.raises(arrayfs.Changed):
        pickle.loads(last).read()


def test_calls_on_the_same_elements_keep_their_order(tmp_path):
    array = arrayfs.create(tmp_path / "a", shape=120, dtype="u1", chunks=1)
    other = arrayfs.open(tmp_path / "a")[::-1][0]
    array.write(1, wait=False)
    first = other.read(wait=False)
    other.write(2, wait=False)
    second = array[-1].read(wait=False)
    other.write(3)
    assert [first.result(), second.result(), *array[-2:].read()] == [1, 2, 1, 3]


def test_a_read_in_a_transaction_sees_just_the_earlier_writes(tmp_path):
    array = arrayfs.create(tmp_path / "a", shape=60, dtype="u1", chunks=1)
    with arrayfs.transaction():
        array[0] = 1
        first = array.read(wait=False)
        array[0] = 2
        second = array.read(wait=False)
    assert (first.result()[0], second.result()[0]) == (1, 2)
    with arrayfs.transaction() as transaction:
        array[0] = 3
        third = array.read(wait=False)
        transaction.abort()
    assert third.result()[0] == 3


def test_comparing_reads_both_sides(tmp_path):
    array = arrayfs.create(tmp_path / "a", shape=2, dtype="U2", format="zarr2")
    array.write("ab")
    assert array[0] == array[1] and array[0] == "ab"
    assert np.array_equal(array != ["ab", "c"], [False, True])
