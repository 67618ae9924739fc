"""Random zarr arrays from the real writers, read whole and in parts; then damaged at random."""

import json
import random

import numcodecs
import numpy as np
import pytest
import zarr.codecs
import zarr.codecs.numcodecs as wrapped

from arrayfs.core.base.errors import ArrayfsError, Changed, Damaged, TooLarge
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.samples import chunk_grid, ramp, tensorstore_objects, with_metadata, zarr_objects

pytestmark = pytest.mark.filterwarnings(
    "ignore:::zarr", "ignore::UserWarning", "ignore::FutureWarning"
)

BYTE_CODECS = [
    {"name": "gzip", "configuration": {"level": 1}},
    {"name": "zstd", "configuration": {"level": 1, "checksum": True}},
    {"name": "blosc", "configuration": {"cname": "lz4", "shuffle": "bitshuffle", "typesize": 2}},
    {"name": "crc32c"},
]


TINY_CHUNKS = chunk_grid(100, 100) | {
    "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 2]}}]
}


def transpose(rng, rank):
    return {"name": "transpose", "configuration": {"order": rng.sample(range(rank), rank)}}


def endian(rng):
    return {"name": "bytes", "configuration": {"endian": rng.choice(["little", "big"])}}


def random_codecs(rng, shape, nesting):
    codecs = [transpose(rng, len(shape)) for _ in range(rng.choice([0, 0, 1, 2]))]
    for codec in codecs:
        shape = [shape[axis] for axis in codec["configuration"]["order"]]
    if not nesting:
        return [*codecs, endian(rng), *rng.sample(BYTE_CODECS, rng.randint(0, 2))]
    inner = [rng.choice([n for n in range(1, size + 1) if size % n == 0]) for size in shape]
    index = [transpose(rng, len(shape) + 1), endian(rng), {"name": "crc32c"}]
    sharding = {
        "chunk_shape": inner,
        "codecs": random_codecs(rng, inner, nesting - 1),
        "index_codecs": index[rng.randint(0, 1) : rng.randint(2, 3)],
        "index_location": rng.choice(["start", "end"]),
    }
    return [*codecs, {"name": "sharding_indexed", "configuration": sharding}]


def random_array(seed):
    """A zarr v3 store by TensorStore, only partly written, and its values."""
    rng = random.Random(seed)
    shape = [rng.randint(1, 14) for _ in range(rng.randint(1, 3))]
    chunks = [rng.choice([2, 4, 6, 8]) for _ in shape]
    codecs = random_codecs(rng, chunks, rng.choice([0, 1, 1, 2]))
    dtype = rng.choice(["uint8", "int16", "float32", "complex64", "uint64", "bfloat16"])
    values = ramp(shape, "uint8").astype(dtype)
    written = tuple(slice(rng.randrange(size), None) for size in shape)
    fill = [7, 0] if dtype == "complex64" else 7
    metadata = chunk_grid(*chunks) | {"codecs": codecs, "fill_value": fill, "data_type": dtype}
    expected = np.full(shape, 7, values.dtype)
    expected[written] = values[written]
    return tensorstore_objects(values[written], "zarr3", metadata, written, shape), expected


async def assert_reads(objects, expected, seed=0, **options):
    rng = random.Random(seed)
    async with open_paths(objects, **options) as paths:
        for _ in range(3):
            at = [
                (rng.randrange(n), rng.randint(0, n), rng.choice([1, 1, 3])) for n in expected.shape
            ]
            view = ",".join(f"{start}:{start + count}:{step}" for start, count, step in at)
            part = expected[tuple(slice(start, start + count, step) for start, count, step in at)]
            assert await paths.read(f"@/slice={view}/data.raw") == part.tobytes(), view
        assert await paths.read("@/data.raw") == expected.tobytes()


@pytest.fixture(scope="module", autouse=True)
def _register_bfloat16():
    import ml_dtypes  # noqa: F401


@pytest.mark.parametrize("seed", range(80))
async def test_any_chain_of_v3_codecs(seed):
    await assert_reads(*random_array(seed), seed)


@pytest.mark.parametrize(
    "filters",
    [
        [numcodecs.Quantize(2, "<f8", "<f4")],
        [numcodecs.BitRound(20)],
        [numcodecs.AsType("<i2", "<f8"), numcodecs.Delta("<i2"), numcodecs.Shuffle(2)],
        [numcodecs.CRC32(), numcodecs.Adler32(location="end"), numcodecs.CRC32C()],
        [numcodecs.Fletcher32(), numcodecs.JenkinsLookup3(5), numcodecs.Base64()],
        [numcodecs.LZMA(3, filters=[{"id": 3, "dist": 8}, {"id": 33, "preset": 1}])],
        [numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.BZ2()],
    ],
    ids=lambda filters: "-".join(each.codec_id for each in filters),
)
@pytest.mark.parametrize("order", "CF")
async def test_v2_filters(filters, order):
    values = ramp((9, 10), "float64")
    options = {"filters": filters, "compressors": numcodecs.Blosc(), "order": order}
    stored = {}
    array = zarr.create_array(stored, data=values, chunks=(4, 6), zarr_format=2, **options)
    await assert_reads({key: data.to_bytes() for key, data in stored.items()}, array[...])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bool", {"filters": [wrapped.PackBits()]}),
        ("f8", {"filters": [wrapped.AsType(encode_dtype="int16", decode_dtype="float64")]}),
        ("f4", {"filters": [wrapped.BitRound(keepbits=20), wrapped.Quantize(digits=3)]}),
        ("i4", {"filters": [wrapped.Delta(dtype="<i4")], "shards": (8, 12)}),
        ("i4", {"serializer": zarr.codecs.ShardingCodec(chunk_shape=(2, 3))}),  # Then compressed.
        ("u2", {"compressors": [wrapped.Shuffle(), wrapped.CRC32(), wrapped.Blosc()]}),
        (">U3", {}),
        ("S3", {"fill_value": b"ab"}),
        ("V4", {}),
        ("m8[10s]", {}),
        ([("a", "<i2"), ("b", "<f8")], {}),
    ],
)
async def test_what_zarr_python_adds_to_v3(dtype, options):
    values = (ramp((9, 10), "int32") * (ramp((9, 10)) % 3 > 0)).astype("int32").astype(dtype)
    expected = values.astype(values.dtype.newbyteorder("<"))
    await assert_reads(zarr_objects(values, (4, 6), **options), expected)


@pytest.mark.parametrize("options", [{"compressors": None}, {"compressors": {"id": "blosc"}}])
@pytest.mark.parametrize("order", "CF")
async def test_large_chunks_in_little_memory(options, order):
    values = ramp((30, 700, 500), "uint32")
    objects = zarr_objects(values, (23, 300, 401), zarr_format=2, order=order, **options)
    await assert_reads(objects, values, memory=48 << 20)


class Counting(MemoryBackend):
    reads = 0

    def download(self, key, span, *arguments):
        self.reads += 1
        self.spans = [*getattr(self, "spans", []), span]
        return super().download(key, span, *arguments)


async def test_an_uncompressed_chunk_is_read_by_range():
    values = ramp((2000, 2000))
    backend = Counting(zarr_objects(values, (2000, 2000), compressors=None))
    async with open_paths(backend) as paths:
        assert await paths.read("@/slice=1500/data.raw") == values[1500].tobytes()
    start, stop = backend.spans[1]  # Between the metadata and its check.
    assert backend.reads == 3 and stop - start <= 128 << 10


async def test_neighbours_in_a_shard_share_a_request():
    values = ramp((64, 64))
    backend = Counting(zarr_objects(values, (4, 4), shards=(64, 64)))
    async with open_paths(backend) as paths:
        assert await paths.read("@/data.raw") == values.tobytes()
    assert backend.reads == 4  # The metadata, the index, the chunks and the metadata again.


async def test_a_shard_replaced_after_its_index_was_read():
    old, new = ramp((8, 8)), np.random.default_rng(0).integers(1, 60000, (8, 8), "uint16")
    backend = MemoryBackend(zarr_objects(old, (4, 4), shards=(8, 8)))
    async with open_paths(backend) as paths:
        inside = await paths.node("@")
        paths.root = inside
        assert await paths.read("slice=0,0/data.raw") == old[0, 0].tobytes()
        backend.put("c/0/0", zarr_objects(new, (4, 4), shards=(8, 8))["c/0/0"])
        assert await paths.read("slice=7/data.raw") == new[7].tobytes()


async def test_one_file_never_has_two_versions_of_a_chunk():
    values = ramp((3000, 3000))
    backend = MemoryBackend(zarr_objects(values, (3000, 3000), compressors=None))
    async with open_paths(backend) as paths:
        file = (await paths.node("@/data.raw")).file()
        assert await file.read(0, 100) == values.tobytes()[:100]
        backend.put("c/0/0", (values + 1).tobytes())
        with pytest.raises(Changed):
            await file.read(10 << 20, 100)


async def test_a_file_never_has_two_versions_of_a_chunk():
    values = ramp((8, 1024, 512))
    backend = MemoryBackend(zarr_objects(values, values.shape, compressors=None))
    async with open_paths(backend) as paths:
        paths.root = await paths.node("@")
        assert await paths.read("slice=0:4/data.raw") == values[:4].tobytes()
        backend.put("c/0/0/0", (values + 1).tobytes())
        with pytest.raises(Changed):  # Its first half is cached.
            await paths.read("data.raw")
        assert await paths.read("data.raw") == (values + 1).tobytes()


async def test_a_read_of_more_chunks_than_are_planned_at_once():
    values = ramp((150, 130))
    await assert_reads(tensorstore_objects(values, "zarr3", TINY_CHUNKS), values)


@pytest.mark.parametrize("codec", ["zlib", "gzip", "bz2", "lzma", "zstd", "lz4", "blosc"])
async def test_a_chunk_that_decodes_to_too_much_or_is_cut(codec):
    objects = zarr_objects(ramp((100,)), (100,), zarr_format=2, compressors={"id": codec})
    bomb = numcodecs.get_codec({"id": codec}).encode(bytes(4 << 20))
    for chunk in bomb, objects["0"][:-5], b"":
        async with open_paths(objects | {"0": chunk}) as paths:
            with pytest.raises(Damaged, match=r"/0: .*(size|truncated|empty)"):
                await paths.read("@/data.raw")


async def test_too_much_work_is_refused_however_it_is_read():
    objects = with_metadata(zarr_objects(ramp((1, 1)), (64, 64)), shape=[1 << 30, 1 << 30])
    async with open_paths({"zarr.json": objects["zarr.json"]}) as paths:
        for step in 128 << 10, 1 << 20:
            with pytest.raises(TooLarge, match="limit"):
                await paths.read("@/downsample=128,128/data.raw", step)


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**64, 1.5, "", "x", "NaN", "0x7", "<U9", "|V0", [], [0], {}]
ODD_VALUES += [[1, 1], [[]], [2**40] * 2, {"name": "bytes"}, {"id": "delta"}, [{"id": "packbits"}]]


def mutate(rng, document):
    holder, key = None, None
    while (
        isinstance(document, dict | list) and document and (holder is None or rng.random() < 0.75)
    ):
        key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
        holder, document = document, document[key]
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)


@pytest.mark.parametrize("seed", range(12))
async def test_damage_raises_only_our_own_errors(seed):
    rng = random.Random(seed)
    filters = [numcodecs.FixedScaleOffset(1, 2, "<f4", "<i2"), numcodecs.Shuffle(2)]
    v2 = {"zarr_format": 2, "filters": filters, "compressors": {"id": rng.choice(["blosc", "lz4"])}}
    intact = random_array(seed)[0] if seed % 3 else zarr_objects(ramp((9, 9), "f4"), (4, 5), **v2)
    name, refused = "zarr.json" if seed % 3 else ".zarray", 0
    for _ in range(100):
        objects, document = dict(intact), json.loads(intact[name])
        if rng.random() < 0.7:
            mutate(rng, document)
            objects[name] = json.dumps(document).encode()
        else:
            key = rng.choice(sorted(objects))
            data = bytearray(objects[key])
            data[rng.randrange(len(data))] = rng.randrange(256)
            objects[key] = bytes(data[: rng.choice([None, rng.randrange(len(data))])])
        async with open_paths(objects) as paths:
            try:
                await (await paths.node("@/data.raw")).file().read(0, 4096)
                await paths.info("@")
            except ArrayfsError:
                refused += 1
    assert refused > 30
