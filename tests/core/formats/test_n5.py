"""N5 datasets by TensorStore, and blocks made by hand where only other writers make them."""

import json
import struct

import numcodecs
import numpy as np
import pytest
import xxhash

from arrayfs.core.base.errors import Damaged, NotFound
from tests.core.formats.stores import load, under
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, tensorstore_objects

CUBE = ramp((11, 7, 5))
BLOSC = {"type": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 2}


def dataset(values, compression="gzip", at=..., shape=None, **attributes):
    if isinstance(compression, str):
        compression = {"type": compression}
    metadata = {"blockSize": [4] * values.ndim, "compression": compression, **attributes}
    return tensorstore_objects(values, "n5", metadata, at, shape)


def one_block(block, shape=(3, 2), **changes):
    attributes = {"dimensions": shape, "blockSize": [4, 4], "dataType": "uint16"}
    attributes |= {"compression": {"type": "raw"}} | changes
    return {"attributes.json": json.dumps(attributes).encode(), "0/0": block}


def header(*shape, mode=0):
    return struct.pack(f">HH{len(shape)}I", mode, len(shape) - mode, *shape)


def body(values):
    return values.astype(">u2").tobytes("F")


def lz4_record(data, method):
    stored = numcodecs.LZ4().encode(data)[4:] if method == 2 else data
    checksum = xxhash.xxh32_intdigest(data, 0x9747B28C) & 0xFFFFFFF if data else 0
    return (
        struct.pack("<8sBIII", b"LZ4Block", method << 4, len(stored), len(data), checksum) + stored
    )


@pytest.mark.parametrize(
    ("compression", "dtype"),
    [
        ("raw", "uint8"),
        ("gzip", "int16"),
        ({"type": "gzip", "useZlib": True}, "uint32"),
        ("bzip2", "int64"),
        ("xz", "float32"),
        ("zstd", "float64"),
        (BLOSC, "uint16"),
    ],
)
async def test_every_compression(compression, dtype):
    values = ramp((11, 7, 5), dtype)
    np.testing.assert_array_equal(await load(dataset(values, compression)), values, strict=True)


async def test_absent_blocks_are_zeros():
    expected = np.zeros((20, 7, 5), CUBE.dtype)
    expected[:11] = CUBE
    objects = dataset(CUBE, at=np.s_[:11], shape=expected.shape)
    np.testing.assert_array_equal(await load(objects), expected)
    np.testing.assert_array_equal(await load(objects, "@/slice=9:14,2"), expected[9:14, 2])


async def test_a_block_is_as_large_as_its_header_says():
    values = ramp((3, 2))
    for start in header(3, 2), header(3, 2, 6, mode=1):
        np.testing.assert_array_equal(await load(one_block(start + body(values))), values)
    grown = await load(one_block(header(3, 2) + body(values), shape=(4, 4)))
    np.testing.assert_array_equal(grown, np.pad(values, [(0, 1), (0, 2)]))


async def test_lz4_as_java_and_z5_write_it():
    values, lz4 = ramp((3, 2)), {"type": "lz4"}
    data = body(values)
    records = lz4_record(data[:5], 1) + lz4_record(data[5:], 2) + lz4_record(b"", 1)
    for stored in records, numcodecs.LZ4().encode(data)[4:]:
        found = await load(one_block(header(3, 2) + stored, compression=lz4))
        np.testing.assert_array_equal(found, values)
    flipped = records[:22] + b"\xff" + records[23:]
    with pytest.raises(Damaged, match="lz4 checksum"):
        await load(one_block(header(3, 2) + flipped, compression=lz4))


async def test_version_1_names_its_compression_differently():
    objects = dataset(CUBE, "bzip2")
    attributes = json.loads(objects["attributes.json"])
    attributes["compressionType"] = attributes.pop("compression")["type"]
    objects["attributes.json"] = json.dumps(attributes).encode()
    np.testing.assert_array_equal(await load(objects), CUBE)


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        (one_block(b""), "0/0: the block is empty"),
        (one_block(header(3, 2)[:7]), "0/0: truncated"),
        (one_block(header(3, 2) + bytes(11)), "0/0: truncated"),
        (one_block(header(3, 2) + bytes(13)), "0/0: wrong size"),
        (one_block(header(5, 2) + bytes(20)), "over the blockSize"),
        (one_block(header(6) + bytes(12)), "1 axes"),
        (one_block(header(3, 2, 7, mode=1) + bytes(14)), "7 values"),
        (one_block(b"\0\2" + bytes(20)), "mode 2"),
        (one_block(b"", dataType="object"), "attributes.json: the dataType 'object'"),
        (one_block(b"", compression={"type": "jpeg"}), "compression 'jpeg'"),
        (one_block(b"", blockSize=None), "blockSize is missing"),
        (one_block(b"", isLabelMultiset=True), "multisets"),
        ({"attributes.json": b'{"dimen'}, "not valid JSON"),
    ],
)
async def test_damage_is_named(objects, cause):
    with pytest.raises(Damaged, match=cause):
        await load(objects)


async def test_every_folder_of_a_container_is_a_group():
    objects = under("a.n5/bare/deep", dataset(CUBE, note="hi")) | under("b/x", dataset(CUBE))
    objects |= under("c.n5/x", dataset(CUBE)) | {"a.n5/attributes.json": b'{"n5": "4.0.0"}'}
    async with open_paths(objects) as paths:
        assert (await paths.info("a.n5@"))["attributes"] == {"n5": "4.0.0"}
        assert await paths.list("a.n5@/bare") == ["info.json", "deep"]
        assert (await paths.info("a.n5@/bare/deep"))["attributes"] == {"note": "hi"}
        for path in "a.n5@/bare/deep", "c.n5@/x":
            np.testing.assert_array_equal(await paths.load(path), CUBE)
        for path in "b@", "a.n5@/absent.n5":
            with pytest.raises(NotFound):
                await paths.node(path)


XYZ, NM = ["x", "y", "z"], ["4 nm", "4 nm", "40 nm"]


@pytest.mark.parametrize(
    ("attributes", "labels", "units"),
    [
        ({"axes": XYZ, "units": ["nm"] * 3, "resolution": [4, 4, 40]}, XYZ, NM),
        ({"units": ["nm", "", "s"]}, [""] * 3, ["1 nm", None, "1 s"]),
        (
            {
                "pixelResolution": {"unit": "nm", "dimensions": [2, 2, 40]},
                "downsamplingFactors": [2, 2, 1],
            },
            [""] * 3,
            NM,
        ),
        ({"transform": {"axes": XYZ[::-1], "scale": [40, 4, 4], "units": ["nm"] * 3}}, XYZ, NM),
        ({"pixelResolution": [1e999, "a", True], "transform": 3}, [""] * 3, [None] * 3),
    ],
)
async def test_labels_and_units(attributes, labels, units):
    objects = dataset(CUBE)
    objects["attributes.json"] = json.dumps(
        json.loads(objects["attributes.json"]) | attributes
    ).encode()
    async with open_paths(objects) as paths:
        info = await paths.info("@")
    assert (info["format"], info["labels"], info["units"]) == ("n5", labels, units)


@pytest.mark.parametrize(
    "attributes",
    [
        {"scales": [[1, 1, 1], [2, 2, 1]], "resolution": [2, 2, 40], "units": ["nm"] * 3},
        {
            "multiscales": [
                {
                    "axes": [{"name": name, "unit": "nm"} for name in "zyx"],
                    "datasets": [
                        {"path": "s0"},
                        {
                            "path": "s1",
                            "coordinateTransformations": [{"type": "scale", "scale": [40, 4, 4]}],
                        },
                    ],
                }
            ]
        },
    ],
)
async def test_a_pyramid(attributes):
    objects = under("s0", dataset(CUBE)) | under("s1", dataset(CUBE[::2, ::2]))
    async with open_paths(objects | {"attributes.json": json.dumps(attributes).encode()}) as paths:
        np.testing.assert_array_equal(await paths.load("@"), CUBE)
        for path in "@/scale=1", "@/scale=s1", "@/s1":
            np.testing.assert_array_equal(await paths.load(path), CUBE[::2, ::2])
            assert (await paths.info(path))["units"] == NM
