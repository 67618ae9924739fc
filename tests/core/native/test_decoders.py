"""The native decoders read what numcodecs, TensorStore and the standard library wrote."""

import gzip
import pickle
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import numcodecs
import numpy as np
import pytest
import tensorstore as ts

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import MiB
from arrayfs.core.codecs.checksums import crc32c
from arrayfs.core.codecs.chunks import DenseCodec
from arrayfs.core.codecs.compression import DECOMPRESSORS, zstd
from arrayfs.core.codecs.delivery import casting, copying, reducing
from arrayfs.core.codecs.specs import make_codec
from arrayfs.core.numeric.layout import Layout
from tests.core.native import chunks
from tests.core.native.chunks import assert_holds_only, destination, random_selection
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_objects


def dense_codec(values, *names):
    layout = Layout.dense(values.shape, values.dtype, range(values.ndim))
    return DenseCodec.of(layout, [make_codec(name, {}, values.dtype) for name in names])


def random_delivery(rng, values):
    """With what it makes of `values`, which `test_deliveries.py` checks."""
    dtype, shape = values.dtype, values.shape
    if dtype.str[1:] not in chunks.NUMBERS or rng.random() < 0.5:
        return copying(dtype), values
    if rng.random() < 0.5:
        expected = np.empty(shape, rng.choice(chunks.NUMBERS))
        delivery = casting(dtype, expected.dtype)
    else:
        factors = tuple(rng.choice([1, 2, 3, 4]) for _ in shape)
        expected = np.empty([-(-n // f) for n, f in zip(shape, factors, strict=True)], dtype)
        delivery = reducing(dtype, factors, rng.choice(["mean", "max"]))
    delivery.deliver(values.copy(), expected)
    return delivery, expected


@pytest.mark.parametrize("kind", chunks.KINDS)
def test_any_part_of_a_chunk_is_delivered(kind):
    rng = random.Random(kind)
    for _ in range(200 if kind == "blosc" else 30):
        codec, stored, values = chunks.KINDS[kind](rng, 200_000 if kind == "blosc" else 20_000)
        found = codec.decode(stored, values.shape)[(*map(slice, values.shape), ...)]
        assert (found.dtype, found.tobytes()) == (values.dtype, values.tobytes())
        for _ in range(4):
            wanted, chosen = random_selection(rng, values)
            delivery, expected = random_delivery(rng, chosen)
            whole, out = destination(rng, expected.shape, expected.dtype)
            codec.native.decode_into(stored, values.shape, wanted, delivery, out)
            assert_holds_only(whole, out, expected)


def test_a_plain_chunk_is_delivered_from_the_span_that_is_wanted():
    rng = random.Random(0)
    for _ in range(60):
        codec, stored, values = chunks.KINDS["plain"](rng, 5000)
        wanted, expected = random_selection(rng, values)
        corners = np.array([(at, at + (n - 1) * step) for at, n, step in wanted], int)
        first, last = (np.array(codec.layout.strides, int) @ corners.reshape(-1, 2)).tolist()
        span = range(first, last + values.itemsize)
        whole, out = destination(rng, expected.shape, values.dtype)
        rest = values.shape, wanted, copying(values.dtype), out, span.start
        with pytest.raises(Damaged, match="truncated"):
            codec.native.decode_into(stored[span.start : span.stop - 1], *rest)
        codec.native.decode_into(stored[span.start : span.stop], *rest)
        assert_holds_only(whole, out, expected)


@pytest.mark.parametrize("cname", ["lz4", "zstd", "zlib"])
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("target", ["u2", "f4"])
def test_blosc_blocks_outside_the_selection_are_not_decoded(cname, shuffle, target):
    values = (np.arange(64 * 128 * 128) % 999).astype("u2").reshape(64, 128, 128)
    frame = bytearray(numcodecs.Blosc(cname, 5, shuffle).encode(values))
    frame[16:20] = b"\xff" * 4  # Where the first block starts.
    codec, out = dense_codec(values, "blosc"), np.empty((2, 128, 100), target)
    wanted = (60, 2, 1), (0, 128, 1), (8, 100, 1)
    codec.native.decode_into(frame, values.shape, wanted, casting(values.dtype, out.dtype), out)
    np.testing.assert_array_equal(out, values[60:62, :, 8:108])
    with pytest.raises(Damaged, match="blosc data is damaged"):
        codec.decode(frame, values.shape)


STREAMS = {"gzip": gzip.compress, "zlib": zlib.compress, "zstd": chunks.unsized_zstd}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("size", [0, 1, 3 * MiB, 70 * MiB])
def test_a_stream_may_hold_as_much_as_the_limit_and_no_more(name, size):
    data = (b"abcdefg" * (size // 7 + 1))[:size]
    stored = STREAMS[name](data) + STREAMS[name](b"end")
    for limit in size + 3, 1 << 70:
        assert bytes(DECOMPRESSORS[name](stored, limit)) == data + b"end"
    with pytest.raises(Damaged, match="wrong size"):
        DECOMPRESSORS[name](stored, size + 2)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_whole_and_followed_by_nothing_but_zeros(name):
    stored = STREAMS[name](bytes(range(200)) * 3)
    for size in range(len(stored)):
        with pytest.raises(Damaged, match="truncated" if size else "empty"):
            DECOMPRESSORS[name](stored[:size], 600)
    for size in range(1, 20):
        with pytest.raises(Damaged):
            DECOMPRESSORS[name](stored + bytes(size - 1) + b"x", 600)


def test_zstd_frames_that_are_to_be_skipped():
    skipped = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
    assert DECOMPRESSORS["zstd"](skipped + zstd.compress(b"values") + skipped, 6) == b"values"


def test_a_codec_is_pickled_without_its_decoder():
    values = ramp((4, 5), "u2")
    codec = dense_codec(values, "zlib")
    assert codec.native is codec.native is not None
    copy = pickle.loads(pickle.dumps(codec))
    np.testing.assert_array_equal(copy.decode(zlib.compress(values), values.shape), values)
    assert copy.id == codec.id


def test_a_structure_of_very_many_big_endian_numbers_is_left_to_numpy():
    dtype = np.dtype([("a", ">u2,u1", (100_000,))])
    values = chunks.random_values(random.Random(0), (2,), dtype)
    codec = dense_codec(values)
    assert codec.native is None
    np.testing.assert_array_equal(codec.decode(values.tobytes(), (2,)), values)


def test_crc32c_continues():
    data = random.Random(0).randbytes(300_000)
    for cut in 0, 1, 1001, len(data):
        assert crc32c(memoryview(data)[cut:], crc32c(data[:cut])) == google_crc32c.value(data)


def test_many_threads_share_a_decoder():
    rng = random.Random(0)
    samples = [make(rng, 50_000) for make in chunks.KINDS.values()]

    def decode(sample):
        codec, stored, values = sample
        out, wanted = np.empty_like(values), tuple((0, size, 1) for size in values.shape)
        codec.native.decode_into(stored, values.shape, wanted, copying(values.dtype), out)
        return out.tobytes() == values.tobytes()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(decode, samples * 20))


def test_a_rare_codec_has_no_decoder():
    assert dense_codec(ramp((4,), "u2"), "zlib", "bz2").native is None


def test_a_selection_outside_the_chunk_or_the_destination_is_refused():
    values = ramp((4,), "u2")
    decoder, delivery = dense_codec(values).native, copying(values.dtype)
    for extent, wanted in (5, (0, 4, 1)), (4, (1, 4, 1)), (4, (0, 4, 2)), (4, (0, 3, 1)):
        with pytest.raises(ValueError, match=r"fit the chunk|wrong shape"):
            decoder.decode_into(values.tobytes(), (extent,), (wanted,), delivery, values.copy())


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
