"""Random writes to new arrays and to those of other producers, read back by those producers."""

import gzip
import json
import os

import ml_dtypes  # noqa: F401
import numcodecs
import numpy as np
import pytest
import tensorstore as ts
import zarr.codecs
import zarr.codecs.numcodecs as wrapped

from arrayfs.core.base.errors import BadRequest, Damaged, ReadOnly
from arrayfs.core.writing.resize import resize_array
from arrayfs.core.writing.targets import why_read_only
from arrayfs.core.writing.write import StoreTransaction
from tests.core.formats.test_precomputed import (
    BLOCK,
    SEGMENTATION,
    labels,
    sharding,
    volume,
    with_scale,
)
from tests.core.formats.test_zarr import random_array
from tests.core.writing.support import (
    assert_same,
    by_tensorstore,
    by_zarr,
    connect,
    read,
    view,
    write,
)
from tests.support.samples import ramp, tensorstore_objects, zarr_objects

pytestmark = pytest.mark.filterwarnings(
    "ignore:::zarr", "ignore::UserWarning", "ignore::FutureWarning"
)
ROUNDS = int(os.environ.get("TESTS_ROUNDS", "1"))  # Raise it for a longer search.


def random_view(random, numbers):
    """A path of views, and what it makes of `numbers`."""
    path = []
    for _ in range(random.integers(4)):
        if not numbers.ndim or not numbers.size:
            break
        verb, axis = random.choice(["slice", "slice", "transpose", "take"]), numbers.ndim - 1
        if verb == "slice":
            index = []
            for size in numbers.shape:
                low, high = sorted(random.integers(size, size=2).tolist())
                choices = [low, slice(low, high + 1), slice(high, None, -2), slice(low, None, 3)]
                index.append([*choices, slice(None), slice(None)][random.integers(6)])
            index.insert(random.integers(len(index) + 1), None)
            words = [f"{i.start}:{i.stop}:{i.step}" if type(i) is slice else str(i) for i in index]
            path.append("slice=" + ",".join(words))
            numbers = numbers[(*index, ...)]
        elif verb == "transpose":
            order = random.permutation(numbers.ndim)
            path.append("transpose=" + ",".join(map(str, order)))
            numbers = numbers.transpose(order)
        else:
            axis = random.integers(numbers.ndim)
            indices = random.permutation(numbers.shape[axis])[:4]
            path.append(f"take={axis},{','.join(map(str, indices))}")
            numbers = numbers.take(indices, axis)
    return "/".join(path), numbers


async def scribble(array, expected, seed, transaction=None, times=4):
    """Write at random to `array` and `expected` alike, and read both back through the caches."""
    random = np.random.default_rng(seed)
    for _ in range(times):
        path, numbers = random_view(random, np.arange(expected.size).reshape(expected.shape))
        shape = [size if random.random() < 0.8 else 1 for size in numbers.shape]
        values = random.integers(
            0, 2 if expected.dtype == bool else 100, shape[random.integers(2) :]
        )
        mask = random.random(numbers.shape) < 0.5 if random.random() < 0.3 else None
        if expected.dtype.kind in "iuf" and random.random() < 0.3:
            path += "/cast=float32"
        target = await view(array, path)
        target = transaction.view(target) if transaction else target
        await read(target)
        await write(array, values, path, transaction, mask=None if mask is None else np.array(mask))
        chosen = ... if mask is None else mask
        spread = np.broadcast_to(values, numbers.shape)
        expected.flat[numbers[chosen]] = spread[chosen].astype(expected.dtype)
        assert_same(
            await read(target), expected.reshape(-1)[numbers.ravel()].reshape(numbers.shape)
        )


def random_spec(random, format):
    def pick(*items):
        return items[random.integers(len(items))]

    rank = 4 if format == "precomputed" else random.integers(0 if "zarr" in format else 1, 4)
    shape, chunks = random.integers(1, 12, rank).tolist(), random.integers(2, 7, rank).tolist()
    spec = {"shape": shape, "chunks": chunks, "format": format}
    if format == "precomputed":
        shape[3] = chunks[3] = pick(1, 2)
        spec |= {"codec": pick("none", "compressed_segmentation"), "origin": [-3, 0, 7, 0]}
        spec["dtype"] = pick("uint32", "uint64")
        return spec | pick({}, {"shards": [2 * n for n in chunks[:3]] + chunks[3:]})
    spec["codec"] = pick("none", "", "zstd:3", "gzip", "gzip:9", "blosc", "blosc:zstd:1")
    spec["dtype"] = pick("uint8", "int16", "uint64", "float32", "float64")
    if format != "n5":
        spec |= {"dtype": pick(spec["dtype"], "bool", "complex64", "bfloat16"), "fill_value": 1}
    if format == "zarr3":
        spec |= pick({}, {"shards": [n * pick(1, 2, 3) for n in chunks]})
    return spec


@pytest.mark.parametrize("format", ["zarr3", "zarr2", "n5", "precomputed"])
@pytest.mark.parametrize("seed", range(10 * ROUNDS))
async def test_new_arrays(format, seed):
    random = np.random.default_rng(seed)
    spec = random_spec(random, format)
    fill = spec.get("fill_value", 0)
    expected = np.full(spec["shape"], fill, spec["dtype"])
    async with connect() as client:
        array = await client.create(**spec)
        await scribble(array, expected, seed)
        transaction = StoreTransaction()
        await scribble(array, expected, seed + 1, transaction)
        await transaction.commit()
        for _ in range(0 if format == "precomputed" and "shards" in spec else 2):
            shape = random.integers(0 if seed % 3 else 1, 12, expected.ndim).tolist()
            shape[3:] = expected.shape[3:]
            await resize_array(await client.open(), shape)
            shared = tuple(map(slice, map(min, shape, expected.shape)))
            expected, old = np.full(shape, fill, expected.dtype), expected
            expected[shared] = old[shared]
        assert_same(await client.load(), expected)
    objects = client.backend.objects()
    assert_same(by_tensorstore(objects, format).read().result(), expected)
    if "zarr" in format and spec["dtype"] != "bfloat16":
        assert_same(by_zarr(objects)[...], expected)


async def rewritten(objects, seed=0):
    async with connect(objects) as client:
        array = await client.open()
        expected = await read(array)
        await scribble(array, expected, seed)
    return client.backend.objects(), expected


@pytest.mark.parametrize("seed", range(30 * ROUNDS))
async def test_any_chain_of_v3_codecs(seed):
    objects, expected = await rewritten(random_array(seed)[0], seed)
    assert_same(by_tensorstore(objects, "zarr3").read().result(), expected)


V2_FILTERS = [
    [numcodecs.Quantize(2, "<f8", "<f4"), numcodecs.Zlib(7)],
    [numcodecs.BitRound(20), numcodecs.GZip()],
    [numcodecs.FixedScaleOffset(1, 10, "<f8", "<i4")],
    [numcodecs.AsType("<i2", "<f8"), numcodecs.Delta("<i2"), numcodecs.Shuffle(2)],
    [numcodecs.CRC32(), numcodecs.Adler32(location="end"), numcodecs.CRC32C()],
    [numcodecs.Fletcher32(), numcodecs.JenkinsLookup3(5), numcodecs.Base64()],
    [numcodecs.LZMA(3, filters=[{"id": 3, "dist": 8}, {"id": 33, "preset": 0}])],
    [numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.BZ2(), numcodecs.Blosc(shuffle=-1)],
]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *[("f8", {"zarr_format": 2, "filters": each, "order": "F"}) for each in V2_FILTERS],
        (">i4", {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        ("bool", {"filters": [wrapped.PackBits()]}),
        ("f8", {"filters": [wrapped.AsType(encode_dtype="int16", decode_dtype="float64")]}),
        ("f4", {"filters": [wrapped.BitRound(keepbits=20), wrapped.Quantize(digits=3)]}),
        ("i4", {"filters": [zarr.codecs.TransposeCodec(order=(1, 0)), wrapped.Delta(dtype="<i4")]}),
        ("i4", {"filters": [wrapped.Delta(dtype="<i4")], "shards": (8, 12)}),
        ("i4", {"serializer": zarr.codecs.ShardingCodec(chunk_shape=(2, 3))}),  # Then compressed.
        ("u2", {"compressors": [wrapped.Shuffle(), wrapped.CRC32(), wrapped.Blosc()]}),
        ("U3", {}),
        ("m8[10s]", {}),
        ([("a", "<i2"), ("b", "<f8")], {}),
    ],
)
async def test_the_codecs_of_zarr_python(dtype, options):
    objects, expected = await rewritten(
        zarr_objects(ramp((9, 10)).astype(dtype), (4, 6), **options)
    )
    assert_same(by_zarr(objects)[...], expected)


@pytest.mark.parametrize(
    "compression",
    [{"type": "bzip2"}, {"type": "xz", "preset": 0}, {"type": "gzip", "useZlib": True}],
)
async def test_the_codecs_of_n5(compression):
    metadata = {"blockSize": [4, 6], "compression": compression}
    objects, expected = await rewritten(tensorstore_objects(ramp((9, 10)), "n5", metadata))
    assert_same(by_tensorstore(objects, "n5").read().result(), expected)


async def test_n5_lz4_in_several_records():
    metadata = {"dimensions": [99999], "blockSize": [99999], "dataType": "uint8"}
    metadata["compression"] = {"type": "lz4"}
    values = np.random.default_rng(0).integers(0, 256, 99999, np.uint8)
    values[66000:] = 3  # So that one record is stored and the other compressed.
    async with connect({"attributes.json": json.dumps(metadata).encode()}) as client:
        await write(await client.open(), values)
        assert_same(await client.load(), values)
    assert client.backend.objects()["0"].count(b"LZ4Block") == 3


@pytest.mark.parametrize(
    "scale",
    [
        SEGMENTATION | {BLOCK: [3, 4, 2]},
        {"sharding": sharding(1, 2, 1, "murmurhash3_x86_128", "gzip", "gzip")},
        {"sharding": sharding(0, 1, 1)},  # Too few shards, so each holds chunks from all over.
        {"sharding": sharding(1, 1, 3)},
    ],
)
@pytest.mark.parametrize("seed", range(2 * ROUNDS))
async def test_the_layouts_of_precomputed(scale, seed):
    objects, expected = await rewritten(volume(ramp((13, 9, 6, 2), "uint32"), **scale), seed)
    assert_same(by_tensorstore(objects, "precomputed").read().result(), expected)


@pytest.mark.parametrize(("dtype", "side"), [("uint32", 8), ("uint64", 8), ("uint32", 48)])
async def test_segmentation_blocks_of_every_width(dtype, side):
    shape = (70, 9, 8, 2) if side == 8 else (48, 48, 48, 1)
    values = (
        labels(shape, dtype, 3000) if side == 8 else np.arange(48**3, dtype=dtype).reshape(shape)
    )
    scale = SEGMENTATION | {BLOCK: [side] * 3, "chunk_size": shape[:3]}
    async with connect(volume(np.zeros_like(values), **scale)) as client:
        await write(await client.open(), values)
    assert_same(by_tensorstore(client.backend.objects(), "precomputed").read().result(), values)


async def test_chunks_keep_the_suffix_of_cloud_volume():
    plain = volume(ramp((13, 9, 6, 1)))
    zipped = {f"{key}.gz": gzip.compress(data) for key, data in plain.items() if key != "info"}
    objects, expected = await rewritten(zipped | {"info": plain["info"]})
    assert objects.keys() == {*zipped, "info"}
    plain |= {key[:-3]: gzip.decompress(objects[key]) for key in zipped}
    assert_same(by_tensorstore(plain, "precomputed").read().result(), expected)


@pytest.mark.parametrize(
    ("scale", "path", "cause"),
    [
        ({"encoding": "jpeg"}, "", "jpeg"),
        ({"chunk_sizes": [[8, 4, 4], [4, 4, 4]]}, "", "several chunk sizes"),
        ({}, "downsample=2,2,2,1/slice=0", "computes its values"),
        ({}, "window=0,9", "computes its values"),
        ({}, "broadcast=13,9,6,4", "more than once"),
        ({}, "take=0,1,5,1", "more than once"),
    ],
)
async def test_what_cannot_be_written(scale, path, cause):
    async with connect(with_scale(volume(ramp((13, 9, 6, 1), "uint8")), **scale)) as client:
        array = await client.open(path)
        assert cause in why_read_only(array)
        with pytest.raises(ReadOnly, match=cause):
            await write(array, 1)
    assert not client.backend.changes


async def test_a_damaged_chunk_can_be_replaced_but_not_changed():
    async with connect(zarr_objects(ramp((6,)), (4,)) | {"c/1": b"rubbish"}) as client:
        array = await client.open()
        with pytest.raises(Damaged, match="c/1"):
            await write(array, 1, "slice=5")
        await write(array, 1, "slice=4:")
        assert (await read(array)).tolist() == [1, 2, 3, 4, 1, 1]


@pytest.mark.parametrize("format", ["zarr3", "zarr2"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("f2", np.nan), ("f8", -np.inf), ("c8", complex(1, np.nan)), ("u8", 2**64 - 1)],
        *[
            ("S3", b"ab"),
            ("U3", "é"),
            ("M8[s]", "2020-01-01"),
            ([("a", "i2"), ("b", "f4")], (1, 2)),
        ],
    ],
)
async def test_types_and_fill_values(format, dtype, fill):
    async with connect() as client:
        array = await client.create([3], dtype, format=format, fill_value=fill, chunks=[2])
        expected = np.array([fill] * 3, dtype)
        expected[0] = np.zeros((), dtype)
        await write(array, expected[:1], "slice=:1")
        assert_same(await client.load(), expected)
    assert_same(by_zarr(client.backend.objects())[...], expected)


@pytest.mark.parametrize("format", ["zarr3", "n5", "precomputed"])
async def test_labels_and_units_reach_tensorstore(format):
    names, units = ("x", "y", "z", "channel"), ("4 nm", "4 nm", "40 nm", None)
    async with connect() as client:
        await client.create([4, 4, 4, 1], format=format, labels=names, units=units)
    theirs = by_tensorstore(client.backend.objects(), format)
    assert theirs.domain.labels == names
    assert theirs.dimension_units[:3] == tuple(map(ts.Unit, units[:3]))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"format": "hdf5"}, "format must be"),
        ({"codec": "lzo"}, "codec must be"),
        ({"codec": "gzip:10"}, "from 0 to 9"),
        ({"codec": "compressed_segmentation"}, "only precomputed"),
        ({"chunks": [2]}, "1 items for 4 axes"),
        ({"chunks": [0, 1, 1, 1]}, "from 1"),
        ({"chunks": [3, 3, 3, 1], "shards": [8, 8, 8, 1]}, "do not divide"),
        ({"format": "n5", "shards": [8, 8, 8, 1]}, "no shards"),
        ({"format": "n5", "fill_value": 1}, "always 0"),
        ({"format": "n5", "dtype": "bool"}, "bool"),
        ({"fill_value": -1}, "is no uint16"),
        ({"fill_value": 0.5}, "is no uint16"),
        ({"dtype": object}, "fixed size"),
        ({"labels": "xxyz"}, "same label"),
        ({"attributes": {"a": {1}}}, "JSON"),
        ({"format": "precomputed", "shape": [8, 8]}, "x, y, z and channel"),
        ({"format": "precomputed", "codec": "compressed_segmentation"}, "cannot hold"),
        ({"format": "precomputed", "chunks": [2, 2, 2, 1], "shards": [2, 2, 8, 1]}, r"try \(4, 4"),
    ],
)
async def test_what_cannot_be_created(spec, cause):
    async with connect() as client:
        with pytest.raises(BadRequest, match=cause):
            await client.create(**{"shape": [8, 8, 8, 1]} | spec)
    assert not client.backend.changes
