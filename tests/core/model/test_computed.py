"""Arrays whose chunks a function makes."""

import threading

import numpy as np
import pytest
import tifffile
from PIL import Image

import arrayfs
from arrayfs.core.base.errors import Damaged, TooLarge
from tests.support.docs import examples
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_objects

VALUES = ramp((10, 13))
assert_equal = np.testing.assert_array_equal


def computed(function, **changes):
    return arrayfs.computed(
        function, **{"shape": (10, 13), "dtype": "u2", "chunks": (4, 5)} | changes
    )


def test_the_example_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples("extending.md", "python")[0], names)
    assert_equal(names["patch"], names["rings"](np.s_[1000:1100, 2000:2100]).astype("f4"))
    with Image.open("rings.png") as image:
        assert (image.size, image.getextrema()) == ((512, 512), (0, 255))


def test_only_the_chunks_that_are_read_are_made_and_each_once(tmp_path):
    calls = []

    def function(index):
        calls.append(index)
        assert threading.current_thread().name == "arrayfs worker"
        return VALUES[index]

    array = computed(function, labels="yx")
    corner = array[-1, 11:]
    assert (corner.shape, corner.labels, calls) == ((2,), ("x",), [])
    assert_equal(corner, VALUES[-1, 11:])
    assert calls == [np.s_[8:10, 10:13]]
    assert_equal(array[::-3, None, ..., np.int64(2) :: 4], VALUES[::-3, None, 2::4])
    array.view("transpose=x,y").save(tmp_path / "it.TIF")
    assert_equal(tifffile.imread(tmp_path / "it.TIF"), VALUES)
    assert len(calls) == 9


def test_a_chunk_is_copied_from_a_buffer_that_its_function_uses_again():
    buffer = np.zeros(2, "u2")

    def function(index):
        buffer[:] = index[0].start
        return buffer

    array = computed(function, shape=[4], chunks=[2])
    assert [array[n].read() for n in (0, 2, 1)] == [0, 2, 0]


@pytest.mark.parametrize(
    "function, cause", [(lambda _: 1 / 0, "ZeroDivision"), (lambda _: [1], r"the shape \(1,\)")]
)
def test_a_failing_function_names_the_chunk(function, cause):
    with pytest.raises(Damaged, match=rf"computing \[4:8,0:5\] failed: .*{cause}"):
        computed(function)[5, 0].read()


@pytest.mark.parametrize(
    "changes", [{"chunks": (0, 1)}, {"chunks": (1,)}, {"shape": (-1, 1)}, {"dtype": object}]
)
def test_bad_settings(changes):
    with pytest.raises(arrayfs.BadRequest):
        computed(VALUES.__getitem__, **changes)


def test_bad_indices():
    array = computed(VALUES.__getitem__)
    for index, error in (10, IndexError), (True, TypeError), ([1.5], IndexError):
        with pytest.raises(error):
            array[index]


@pytest.mark.parametrize("memory", [1024, 256 << 20])
async def test_a_halo_hides_the_seams_between_chunks(memory):
    def blur(values):
        padded = np.pad(values, 2).astype("f8")
        return np.lib.stride_tricks.sliding_window_view(padded, (5, 5)).sum((2, 3))

    async with open_paths(zarr_objects(VALUES, (3, 4)), memory) as paths:
        array = (await paths.node("@/slice=1:,::-1")).content
        once = arrayfs.map_chunks(array, blur, dtype="f8", halo=2)
        paths.enter(arrayfs.map_chunks(once, blur, halo=[2, 3]))
        assert_equal(await paths.load("slice=::2"), blur(blur(VALUES[1:, ::-1]))[::2])


async def test_a_huge_halo_is_refused():
    async with open_paths(zarr_objects(VALUES, (3, 4))) as paths:
        array = (await paths.node(f"@/broadcast={10**9},10,13")).content
        with pytest.raises(TooLarge, match="halo"):
            arrayfs.map_chunks(array, abs, halo=10**9)
