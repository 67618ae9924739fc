"""Views as paths: chained, lazy, and as cheap on a huge array as on a small one."""

import errno
import math
import os

import numpy as np
import pytest
import tensorstore as ts

from tests.support.mounts import raises_errno
from tests.support.samples import (
    assert_holds,
    chunk_grid,
    info,
    ramp,
    tensorstore_objects,
    zarr_objects,
)

VOLUME = np.random.default_rng(0).integers(0, 9, (12, 21, 30), "uint16") * 50
FLOATS = np.array([np.nan, -np.inf, -1.9, 0.9, 1.9, 255.5, 300, np.inf], "float32")
HUGE = (34432, 39552, 41408)  # 56 trillion elements.
PATCH = ramp((100, 100), "uint8")
PATCH_AT = np.s_[30000, 20000:20100, 40000:40100]


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    for name in "vol", "untouched":
        module_gcs.put_all(zarr_objects(VOLUME, (5, 8, 7)), name)
    module_gcs.put_all(zarr_objects(FLOATS, (3,)), "floats")
    huge = tensorstore_objects(PATCH, "zarr3", chunk_grid(64, 64, 64), PATCH_AT, HUGE)
    module_gcs.put_all(huge, "huge")
    return module_mount(module_gcs)


def downsample(values, factors, method="mean"):
    return ts.downsample(ts.array(values), factors, method).read().result()


VIEWS = {
    "slice=2:9": VOLUME[2:9],
    "slice=1:10,0:20:3,5": VOLUME[1:10, 0:20:3, 5],
    "slice=-1,-5:,:-25": VOLUME[-1, -5:, :-25],
    "slice=::-1,::2": VOLUME[::-1, ::2],
    "slice=:None:2": VOLUME[::2],
    "slice=...,3": VOLUME[..., 3],
    "slice=None,4,...,None": VOLUME[None, 4, ..., None],
    "slice=1,2,3": VOLUME[1, 2, 3],
    "slice=5:5": VOLUME[5:5],
    "slice=10:999": VOLUME[10:],
    "slice=2:/slice=::3/slice=1": VOLUME[5],
    "cast=float32": VOLUME.astype("float32"),
    "cast=uint8/cast=int64": VOLUME.astype("uint8").astype("int64"),
    "downsample=1,4,4": downsample(VOLUME, [1, 4, 4]),
    **{
        f"downsample=2,4,7,{method}": downsample(VOLUME, [2, 4, 7], method)
        for method in ("mean", "stride", "median", "mode", "min", "max")
    },
    "slice=3:10/downsample=1,4,4/cast=float32": downsample(VOLUME[3:10], [1, 4, 4]).astype("f4"),
    "cast=float64/downsample=2,1,2/slice=1:,0": downsample(VOLUME.astype("f8"), [2, 1, 2])[1:, 0],
    # A slice starts at 0, so the blocks move with it.
    "slice=1:,1:,1:/downsample=2,2,2": downsample(VOLUME[1:, 1:, 1:], [2, 2, 2]),
    "downsample=2,2,2,max/downsample=2,2,2,max": downsample(VOLUME, [4, 4, 4], "max"),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_matches_numpy_and_tensorstore(mnt, view):
    assert_holds(mnt / "vol@" / view, VIEWS[view])


def test_float_to_integer_truncates_and_saturates(mnt):
    assert_holds(mnt / "floats@/cast=uint8", np.array([0, 0, 0, 0, 1, 255, 255, 255], "uint8"))


def test_a_view_describes_itself(mnt):
    found = info(mnt / "vol@/slice=3:5,7/cast=bfloat16")
    assert (found["kind"], found["dtype"]) == ("array", "bfloat16")
    assert (found["shape"], found["origin"]) == ([2, 30], [0, 0])


def test_views_fetch_no_data_until_a_file_is_used(mnt, module_gcs):
    view = mnt / "untouched@/slice=2:/downsample=2,2,2/cast=float32"
    assert sorted(os.listdir(view)) == ["data.npy", "data.raw", "info.json"]
    assert (view / "data.raw").stat().st_size == 4 * math.prod(info(view)["shape"])
    assert not module_gcs.reads("untouched/c/")


@pytest.mark.parametrize(
    "view",
    [
        *["slice=a", "slice=12", "slice=-13", "slice=0,0,0,0", "slice=::0", "slice=...,..."],
        *["slice=1:2:3:4", "slice=1.5", "cast=", "cast=float99", "cast=object", "downsample=2,2"],
        *["downsample=0,1,1", "downsample=-2,1,1", "downsample=2,2,2,best", "downsample="],
        "slice=0/downsample=2,2,2",
    ],
)
def test_bad_arguments(mnt, view):
    with raises_errno(errno.EINVAL):
        (mnt / "vol@" / view / "data.npy").read_bytes()


def test_an_unknown_verb_does_not_exist(mnt):
    with raises_errno(errno.ENOENT):
        (mnt / "vol@/sharpen=3").stat()


def test_a_chain_past_the_limit_is_refused(mnt):
    assert_holds(mnt / "vol@" / ("slice=:/" * 16), VOLUME)
    with raises_errno(errno.EFBIG):
        (mnt / "vol@" / ("cast=int32/" * 300) / "data.raw").stat()


def test_a_patch_of_a_huge_array_costs_only_its_chunks(mnt, module_gcs):
    module_gcs.log()
    patch = np.load(mnt / "huge@/slice=30000,20000:20100,40000:40100/data.npy")
    requests = module_gcs.log()
    np.testing.assert_array_equal(patch, PATCH)
    chunks = sorted(request.key for request in requests if request.key.startswith("huge/c/"))
    assert sorted(set(chunks)) == [
        f"huge/c/468/{y}/{x}" for y in (312, 313, 314) for x in (625, 626)
    ]
    assert len(requests) <= 15


def test_a_huge_array_has_its_size_and_can_be_sought(mnt):
    assert info(mnt / "huge@")["shape"] == list(HUGE)
    assert (mnt / "huge@/data.raw").stat().st_size == math.prod(HUGE)
    with open(mnt / "huge@/data.raw", "rb", buffering=0) as file:
        offset = (30000 * HUGE[1] + 20000) * HUGE[2] + 40000
        assert os.pread(file.fileno(), 102, offset - 1) == b"\0" + PATCH[0].tobytes() + b"\0"


def test_a_read_that_would_be_too_much_work_is_refused_before_it_starts(mnt, module_gcs):
    path = mnt / "huge@/downsample=10000,10000,10000/data.npy"
    with raises_errno(errno.EFBIG):
        path.read_bytes()
    assert "huge" in mnt.why(path)
    assert not module_gcs.reads("huge/c/0/")
