"""What random chains do not show: refusals, labels, units, and what a view fetches."""

from collections import Counter

import numpy as np
import pytest
import tensorstore as ts

from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge
from tests.core.formats.stores import CountingBackend
from tests.support.inprocess import open_paths
from tests.support.samples import chunk_grid, ramp, tensorstore_objects, zarr_objects

VOLUME = ramp((4, 5, 6))
LABELLED = zarr_objects(VOLUME, (2, 2, 2), dimension_names=["z", "a,b", "x"])


@pytest.mark.parametrize(
    "view, expected",
    [
        ("slice=1,x=2:4", VOLUME[1, :, 2:4]),
        ("slice=...,0,z=-1", VOLUME[-1, :, 0]),
        ("slice=a%2Cb=3", VOLUME[:, 3]),
        ("box=1:,2:4/box=z=1,a%2Cb=3", VOLUME[1, 3]),
        ("box=2:2", VOLUME[2:2]),
        ("transpose=", VOLUME.T),
        ("transpose=x,...", VOLUME.transpose(2, 0, 1)),
        ("slice=:1/broadcast=0,5,6", VOLUME[:0]),
        ("shard=9,10,x", VOLUME[..., :0]),
        ("take=z,3,0,0/take=x,1,5,1,2", VOLUME[[3, 0, 0]][..., [1, 5, 1, 2]]),
        ("slice=0,0/window=2.,.6e1", np.array([0, 0, 64, 128, 191, 255], "uint8")),
    ],
)
async def test_spellings(view, expected):
    async with open_paths(LABELLED) as paths:
        np.testing.assert_array_equal(await paths.load(f"@/{view}"), expected, strict=True)


@pytest.mark.parametrize(
    "view, cause",
    [
        ("slice=y=1", "the labels are"),
        ("slice==1", "no axis is labelled"),
        ("slice=1,z=1", "given twice"),
        ("slice=x=1,x=2", "given twice"),
        ("slice=x=None", "whole number"),
        ("box=0:5", "covers 0:4"),
        ("box=-1", "out of bounds"),
        ("box=2:/box=1:", "covers 2:4"),
        ("box=4:0:-1", "out of bounds"),
        ("box=3:1", "ends before it starts"),
        ("take=0", "at least one index"),
        ("take=3,0", "no axis 3"),
        ("take=x,0,6", "out of bounds"),
        ("transpose=0,1", "named once"),
        ("transpose=0,1,z", "named once"),
        ("broadcast=5,6", "cannot be broadcast"),
        ("broadcast=8,5,6", "cannot be broadcast"),
        ("broadcast=-1,4,5,6", "at least 0"),
        ("shard=2,2", "no part 2"),
        ("shard=0,0", "no part 0"),
        ("shard=1", "it takes a part"),
        ("slice=0,0,0/shard=0,1", "no axis 0"),
        ("window=1", "two values"),
        ("window=1,1", "must differ"),
        ("window=0,1e999", "finite"),
        ("window=nan,1", "must be a number"),
        ("cast=complex64/window=0,1", "real numbers"),
    ],
)
async def test_refusals(view, cause):
    async with open_paths(LABELLED) as paths:
        with pytest.raises(BadRequest, match=cause):
            await paths.node(f"@/{view}")


async def test_text_that_is_no_number_fails_to_cast():
    async with open_paths(zarr_objects(np.array(["1", "x"]), (2,), zarr_format=2)) as paths:
        assert await paths.load("@/slice=0/cast=int8") == 1
        with pytest.raises(Damaged, match="cannot be cast"):
            await paths.load("@/cast=int8")


async def test_the_voxel_size_and_offset_follow_the_views():
    scale = {"resolution": [4, 4, 40]}
    spec = {"driver": "neuroglancer_precomputed", "kvstore": "memory://", "scale_metadata": scale}
    domain = ts.IndexDomain(inclusive_min=[100, -6, 0, 0], shape=[8, 8, 8, 1])
    array = ts.open(spec, create=True, dtype="uint8", domain=domain).result()
    async with open_paths({"info": array.kvstore["info"]}) as paths:
        info = await paths.info(
            "@/box=102:,-4:/downsample=2,1,1,1/take=z,0,1,5/transpose=z,y,x,..."
        )
    assert info["origin"] == [0, -4, 51, 0]
    assert info["units"] == [None, "4 nm", "8 nm", None]


@pytest.mark.parametrize("memory", [256 << 20, 6 << 20])
@pytest.mark.parametrize(
    "view, function, chunks",
    [
        ("transpose=2,1,0", np.transpose, 32),
        ("take=0,63,1,0,62,1", lambda values: values[[63, 1, 0, 62, 1]], 16),
        ("take=2,3,0,9/take=1,7,1,1", lambda values: values[..., [3, 0, 9]][:, [7, 1, 1]], 4),
        ("slice=5/broadcast=40,128,256", lambda values: np.stack([values[5]] * 40), 8),
        ("transpose=1,0,2/shard=1,2/transpose=1,0,2/slice=:9,:,:9", lambda v: v[:9, 64:, :9], 1),
    ],
)
async def test_each_chunk_that_is_needed_is_fetched_once(view, function, chunks, memory):
    values = ramp((64, 128, 256))
    backend = CountingBackend(zarr_objects(values, (16, 64, 64)))
    async with open_paths(backend, memory) as paths:
        np.testing.assert_array_equal(await paths.load(f"@/{view}"), function(values))
    fetched = Counter(key for key, _ in backend.downloads if key.startswith("c/"))
    assert list(fetched.values()) == [1] * chunks


async def test_a_huge_view_of_little_data_is_lazy_but_cannot_be_reduced():
    objects = tensorstore_objects(ramp((3,)), "zarr3", chunk_grid(2))
    async with open_paths(objects) as paths:
        huge = f"@/broadcast={10**9},{10**9},3"
        assert (await paths.load(f"{huge}/slice=-1,-1")).tolist() == [1, 2, 3]
        with pytest.raises(TooLarge):
            await paths.load(f"{huge}/downsample={10**9},{10**9},1")


@pytest.mark.parametrize("view", ["cast=float32", "cast=int32", "downsample=1,2,2,max"])
async def test_views_of_uncompressed_chunks_that_are_read_in_uneven_ranges(view):
    values = ramp((6, 1024, 1024), "u2")
    expected = values.reshape(6, 512, 2, 512, 2).max((2, 4)) if "max" in view else values
    async with open_paths(zarr_objects(values, (3, 1024, 1024), compressors=None)) as paths:
        np.testing.assert_array_equal(await paths.load(f"@/{view}"), expected)
