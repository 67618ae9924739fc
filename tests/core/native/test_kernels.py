"""The compiled loops, against NumPy and TensorStore."""

import math
import random
from contextlib import suppress

import numcodecs
import numpy as np
import pytest
import tensorstore as ts

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs import compression
from arrayfs.core.codecs.chunks import DenseCodec
from arrayfs.core.codecs.specs import make_codec
from arrayfs.core.formats.precomputed.segmentation import decode_into
from arrayfs.core.native import copy_rows, sum_blocks, widen_rows
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.placing import place
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_objects


@pytest.mark.parametrize("seed", range(20))
def test_place_writes_what_assignment_does_and_nothing_else(seed):
    rng = random.Random(seed)
    shape = (*rng.choice([(2100,), (3, 700), (45, 1, 50), (7, 20, 15)]), rng.choice([32, 77, 128]))
    values = ramp(shape, rng.choice(["u1", "<i2", ">i2", "f8", "M8[s]"]))[:: rng.choice([1, -1])]
    expected = np.zeros([2 * size + 1 for size in shape], values.dtype.newbyteorder("<"))
    found = expected.copy()
    at = [slice(1, None, 2) if rng.random() < 0.5 else slice(size, 0, -1) for size in shape[:-1]]
    at = (*at, slice(3, 3 + shape[-1]))
    expected[at] = values
    place(found[at], values)
    np.testing.assert_array_equal(found, expected)


def test_the_compiled_copy_refuses_what_it_would_get_wrong():
    out = np.zeros((4, 8), np.uint8)
    for source in out[:3].copy(), out.T.copy().T, out.astype("u2"), np.zeros((), np.uint8):
        with pytest.raises(ValueError, match="rows of bytes"):
            copy_rows(out, source)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_sums_of_blocks(dtype):
    rng, bounds = np.random.default_rng(0), np.iinfo(dtype)
    for rank in [1, 2, 3, 4] * 10:
        shape = rng.integers(1, 5, 2 * rank)
        blocks = rng.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)
        blocks = blocks[::-1] if rank > 1 else blocks
        sums = np.empty(shape[::2], np.int32)
        sum_blocks(sums, blocks, bounds.min < 0)
        np.testing.assert_array_equal(sums, blocks.sum(tuple(range(1, 2 * rank, 2)), np.int32))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_means_of_blocks(dtype):
    rng, bounds = np.random.default_rng(0), np.iinfo(dtype)
    for factors in [2, 1], [2, 2], [3, 4], [1, 7]:
        values = rng.integers(bounds.min, bounds.max, (60, 84), dtype, endpoint=True)
        means = np.empty(np.array(values.shape) // factors, dtype)
        blocks = values.reshape(len(means), factors[0], -1, factors[1])
        sum_blocks(means, blocks, bounds.min < 0)
        np.testing.assert_array_equal(means, ts.downsample(ts.array(values), factors, "mean"))


def far_flung(shape, dtype, shift):
    """Zeros, and a part of them whose rows lie far enough apart to be streamed."""
    whole = np.zeros((shape[0], (9 << 20) // shape[0] // np.dtype(dtype).itemsize), dtype)
    rows = whole[:, shift : shift + math.prod(shape[1:-1]) * (shape[-1] + 3)]
    return whole, rows.reshape(*shape[:-1], -1)[..., : shape[-1]]


@pytest.mark.parametrize("width", [64, 129, 1000, 2500])
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_rows_that_are_streamed_or_widened(dtype, width):
    values = np.random.default_rng(0).integers(-(2**15), 2**16, (4, 9, width)).astype(dtype)
    whole, out = far_flung(values.shape, dtype, width % 7)
    copy_rows(out.view("u1"), values.view("u1"))
    wide_whole, wide = far_flung(values.shape, "f4", width % 7)
    near = np.empty(values.shape, "f4")
    for target in wide, near:
        widen_rows(target, values, dtype[0] == "i")
    for found in out, wide, near:
        np.testing.assert_array_equal(found, values)
    assert np.count_nonzero(whole) == np.count_nonzero(wide_whole) == np.count_nonzero(values)
    with pytest.raises(ValueError, match="small integers"):
        widen_rows(near, near, False)


def blosc_chunk(rng):
    dtype = np.dtype(rng.choice(["u1", "u2", "u4", "u8", "c16"]))
    shape = (rng.randint(2, 6), rng.randint(20, 90), rng.choice([50, 128, 1111]))
    noise = np.random.default_rng(rng.getrandbits(32)).integers(0, rng.choice([3, 256]), shape)
    values = noise * (np.arange(shape[1]) % 4 == 0)[:, None] if rng.random() < 0.5 else noise // 2
    values = (values if dtype.itemsize > 1 else values // 64).astype(dtype)
    block = rng.choice([0, 256, 4096, 50_000])
    codec = numcodecs.Blosc(rng.choice(["lz4", "lz4hc", "zstd"]), 3, rng.choice([0, 1]), block)
    layout = Layout.dense(shape, dtype, range(3))
    return values, codec.encode(values), DenseCodec.of(layout, [make_codec("blosc", {}, dtype)])


def test_any_box_of_a_blosc_frame_is_decoded_in_place():
    rng, direct = random.Random(0), 0
    for _ in range(100):
        values, frame, decoder = blosc_chunk(rng)
        assert compression.unblosc(frame, values.nbytes) == values.tobytes()
        inside = (
            *(range(rng.randrange(n // 2), n, rng.choice([1, 1, 3])) for n in values.shape[:2]),
            range(rng.choice([0, 7]), values.shape[2] - rng.choice([0, 5])),
        )
        expected = values[np.ix_(*inside)]
        whole, far = far_flung(expected.shape, values.dtype, rng.randrange(9))
        for out in np.empty_like(expected)[::-1], far:
            if decoder.decode_in_place(frame, inside, out):
                direct += 1
                np.testing.assert_array_equal(out, expected)
        assert np.count_nonzero(whole) == np.count_nonzero(far)
    assert direct > 160  # Blosc stores the others uncompressed.


def test_a_damaged_blosc_frame_is_declined_or_read_as_blosc_reads_it():
    rng, declined = random.Random(1), 0
    for _ in range(60):
        values, frame, _ = blosc_chunk(rng)
        out = np.empty(values.nbytes, np.uint8)
        for _ in range(20):
            damaged = bytearray(frame)
            damaged[rng.randrange(rng.choice([16, 64, len(frame)]))] = rng.getrandbits(8)
            damaged = bytes(damaged[: rng.choice([None, None, None, rng.randrange(len(frame))])])
            if compression.unblosc_rows(out, damaged, len(out), 0, ()):
                assert out.tobytes() == numcodecs.blosc.decompress(damaged)
            else:
                declined += 1
    assert 300 < declined < 1100


def test_the_compiled_sum_refuses_what_it_would_get_wrong():
    blocks = np.zeros((4, 8), np.uint8)
    for source in blocks[:3], blocks[:, ::2], blocks[:, :4], blocks.astype("u4"), blocks[0]:
        with pytest.raises(ValueError, match="rows of small integers"):
            sum_blocks(np.empty(4, np.int32), source, False)


def segmentation_chunk(values, block):
    context = ts.Context()
    scale = {
        "size": values.shape[:3],
        "chunk_size": values.shape[:3],
        "encoding": "compressed_segmentation",
        "compressed_segmentation_block_size": block,
    }
    spec = {"driver": "neuroglancer_precomputed", "kvstore": "memory://", "scale_metadata": scale}
    array = ts.open(
        spec, create=True, dtype=values.dtype, shape=values.shape, context=context
    ).result()
    array.write(values).result()
    (key,) = [key for key in array.kvstore.list().result() if key != b"info"]
    return array.kvstore[key]


@pytest.mark.parametrize("seed", range(12))
def test_any_part_of_a_segmentation_chunk_and_no_crash_on_a_damaged_one(seed):
    rng = random.Random(seed)
    shape = (*(rng.randint(1, 20) for _ in range(3)), rng.randint(1, 2))
    block, dtype = [rng.randint(1, 9) for _ in range(3)], rng.choice(["u4", "u8"])
    labels = np.random.default_rng(seed).integers(1, np.iinfo(dtype).max, 2 ** (seed % 11), dtype)
    values = np.random.default_rng(seed).choice(labels, shape)
    data = segmentation_chunk(values, block)
    for _ in range(30):
        inside = tuple(range(rng.randrange(n), n, rng.choice([1, 1, 2, 11])) for n in shape)
        expected = values[np.ix_(*inside)]
        out = np.empty(expected.shape, dtype, rng.choice("CF"))
        decode_into(block, data, shape, inside, out)
        np.testing.assert_array_equal(out, expected)
        damaged = np.frombuffer(data, "u4").copy()
        damaged[rng.randrange(min(len(damaged), 40))] = rng.getrandbits(rng.choice([8, 25, 32]))
        with suppress(Damaged):
            decode_into(block, damaged.tobytes(), shape, inside, out)
    with pytest.raises(Damaged, match="truncated"):
        decode_into(block, data[:-4], shape, tuple(map(range, shape)), np.empty_like(values))


@pytest.mark.parametrize(
    "options",
    [{}, {"compressors": None}, {"zarr_format": 2, "order": "F"}, {"shards": (16, 512, 256)}],
)
@pytest.mark.parametrize("dtype", ["<i2", ">i2"])
async def test_views_of_chunks_that_are_used_where_they_are_decoded(options, dtype):
    values = np.random.default_rng(0).integers(-999, 999, (16, 512, 300)).astype(dtype)
    values[:8, :256, :256] = 7  # Left out, as the fill value.
    objects = zarr_objects(values, (8, 256, 256), fill_value=7, **options)
    mean = ts.downsample(ts.array(values.astype("i2")), [2, 4, 4], "mean").read().result()
    async with open_paths(objects) as paths:
        np.testing.assert_array_equal(await paths.load("@/downsample=2,4,4"), mean)
        np.testing.assert_array_equal(await paths.load("@/cast=float32"), values)


async def test_an_image_of_one_channel_is_widened_into_a_transposed_buffer():
    values = ramp((7, 5, 1), "u2")
    async with open_paths(zarr_objects(values, values.shape)) as paths:
        found = await paths.load("@/cast=float32/transpose=1,0,2")
    np.testing.assert_array_equal(found, values.transpose(1, 0, 2))


def test_a_frame_of_short_rows_is_not_decoded_a_row_at_a_time():
    values = np.zeros((64, 64, 3), np.uint8)
    layout = Layout.dense(values.shape, values.dtype, range(3))
    decoder = DenseCodec.of(layout, [make_codec("blosc", {}, values.dtype)])
    frame, whole = numcodecs.Blosc("lz4").encode(values), tuple(map(range, values.shape))
    assert not decoder.decode_in_place(frame, whole, np.empty_like(values))
