"""Random chunks, stored by the real libraries, and random places to put their values."""

import gzip
import math
import struct
import zlib
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import tensorstore as ts
from numcodecs.checksum32 import CRC32C

from arrayfs.core.codecs.chunks import ChunkCodec, DenseCodec
from arrayfs.core.codecs.compression import zstd
from arrayfs.core.codecs.specs import make_codec
from arrayfs.core.formats.n5.blocks import BlockCodec
from arrayfs.core.formats.precomputed.chunks import ScaleCodec
from arrayfs.core.numeric.layout import Layout

NUMBERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]
OTHERS = ["c16", "S3", "U2", "M8[s]", "f2", "u1,u2,f8", [("a", "i2,u1", (3,)), ("b", "c8")]]


class Sample(NamedTuple):
    codec: ChunkCodec
    stored: bytes
    values: Any
    """Their shape is the chunk's extent."""


def random_shape(rng, most=60_000, rank=None):
    rank = rng.choice([0, 1, 2, 3, 3, 3, 4, 5]) if rank is None else rank
    shape = [rng.choice([1, 2, 3, 7, 16, 32, 33, 64, 70, 300, 5000]) for _ in range(rank)]
    while math.prod(shape) > most:
        axis = rng.randrange(rank)
        shape[axis] = -(-shape[axis] // 2)
    return tuple(shape)


def random_values(rng, shape, dtype, top=256):
    """Of any bits, if `top` is 256. With less they can be compressed."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    data = np.random.default_rng(rng.getrandbits(32)).integers(0, top, size, np.uint8)
    return np.ndarray(shape, dtype, data)


def compressible(rng, shape, dtype):
    values = random_values(rng, shape, dtype, rng.choice([2, 16, 256]))
    if rng.random() < 0.7:
        values.reshape(-1).view(np.uint8)[:: rng.choice([1, 2])][rng.randrange(999) :] &= 1
        values.reshape(-1)[values.size // 3 : values.size // 2] = values.reshape(-1)[:1]
    return values


def destination(rng, shape, dtype):
    """Zeros, and a part of them of `shape`: in any order, maybe reversed, sparse or far apart."""
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    steps = [rng.choice([1, 1, 1, 1, 1, 1, 2, -1]) for _ in shape]
    margins = [rng.choice([0, 0, 1]) for _ in shape]
    sizes = [shape[a] * abs(steps[a]) + 2 * margins[a] for a in order]
    whole = outer = np.zeros(sizes, dtype)
    if len(shape) > 1 and rng.random() < 0.15:  # Rows that lie so far apart are streamed.
        row = math.prod(sizes[1:])
        whole = np.zeros((sizes[0], row + (9 << 20) // sizes[0] // outer.itemsize), dtype)
        outer = whole[:, :row].reshape(sizes)
    outer = outer.transpose(np.argsort(order).astype(int))
    inner = outer[(*(slice(m, -m or None) for m in margins), ...)]
    return whole, inner[(*(slice(None, None, step) for step in steps), ...)]


def assert_holds_only(whole, out, expected):
    assert out.shape == expected.shape
    if out.dtype.kind == "f" and out.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(out, expected)  # The bits of a NaN may differ.
    else:
        assert out.tobytes() == expected.tobytes()
    out[...] = np.zeros((), out.dtype)
    assert not whole.reshape(-1).view(np.uint8).any()


def random_selection(rng, values):
    """What `decode_into` takes, and the values that it stands for."""
    axes = [
        range(size)
        if rng.random() < 0.5
        else range(
            start := rng.randrange(size), rng.randint(start + 1, size), rng.choice([1, 1, 3])
        )
        for size in values.shape
    ]
    chosen = values[(*(slice(axis.start, axis.stop, axis.step) for axis in axes), ...)]
    return tuple((axis.start, len(axis), axis.step) for axis in axes), chosen


def in_members(rng, compress, data):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.choice([0, 0, 1, 3])))
    parts = [data[low:high] for low, high in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    return b"".join(map(compress, parts)) + bytes(rng.choice([0, 0, 1, 20]))


def unsized_zstd(data):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(data) + compressor.flush()


def encode(rng, name, data):
    """The settings that decoding needs, and the encoded bytes."""
    if name == "blosc":
        cname = rng.choice([b"lz4", b"lz4", b"lz4hc", b"zstd", b"zlib", b"blosclz"])
        level, shuffle = rng.choice([0, 1, 5, 5, 5]), rng.choice([0, 1, 1, 2])
        block, width = rng.choice([0, 256, 4096, 50_000]), rng.choice([1, 2, 2, 3, 4, 8, 16])
        return {}, numcodecs.blosc.compress(data, cname, level, shuffle, block, width)
    if name in ("gzip", "zlib", "zstd"):
        compress = {"gzip": gzip.compress, "zlib": zlib.compress}.get(name)
        return {}, in_members(rng, compress or rng.choice([zstd.compress, unsized_zstd]), data)
    if name == "lz4":
        return {}, numcodecs.LZ4().encode(data)
    if name == "shuffle":
        width = rng.choice([n for n in (1, 2, 3, 4, 8, 16, 32) if len(data) % n == 0])
        return {"elementsize": width}, bytes(numcodecs.Shuffle(width).encode(data))
    kind = {"crc32": numcodecs.CRC32, "crc32c": CRC32C, "adler32": numcodecs.Adler32}[name]
    location = rng.choice(["start", "end"])
    return {"location": location}, bytes(kind(location).encode(data))


STEPS = ["blosc", "zstd", "gzip", "zlib", "lz4", "shuffle", "crc32", "crc32c", "adler32"]


def dense(rng, most, names=None):
    dtype = np.dtype(rng.choice(NUMBERS if rng.random() < 0.8 else OTHERS))
    values = compressible(rng, random_shape(rng, most), dtype)
    order = list(range(values.ndim))
    if rng.random() < 0.3:
        rng.shuffle(order)
    stored = dtype.newbyteorder(rng.choice("<<>"))
    data, codecs = values.transpose(order).astype(stored).tobytes(), []
    for name in rng.choices(STEPS, k=rng.randint(1, 3)) if names is None else names:
        settings, data = encode(rng, name, data)
        codecs.append(make_codec(name, settings, dtype))
    return Sample(DenseCodec.of(Layout.dense(values.shape, stored, order), codecs), data, values)


def n5(rng, most):
    dtype, full = np.dtype(rng.choice(NUMBERS)), random_shape(rng, most)
    own, extent = (tuple(rng.choice([n, n, rng.randint(1, n)]) for n in full) for _ in range(2))
    block, values = compressible(rng, own, dtype), np.zeros(full, dtype)
    values[tuple(map(slice, own))] = block
    counted = [block.size] * rng.randint(0, 1)
    header = struct.pack(f">HH{len(own + tuple(counted))}I", len(counted), len(own), *own, *counted)
    name = rng.choice(["raw", "gzip", "zlib", "blosc", "zstd"])
    data = block.astype(dtype.newbyteorder(">")).tobytes("F")
    data = data if name == "raw" else encode(rng, name, data)[1]
    return Sample(BlockCodec(full, dtype, name), header + data, values[(*map(slice, extent), ...)])


def precomputed(rng, most, encoding):
    shape = (*random_shape(rng, most // 2, 3), rng.randint(1, 2))
    dtype, block = np.dtype(rng.choice(["u1", "u2", "u4", "u8", "f4"])), ()
    if encoding == "raw":
        values = compressible(rng, shape, dtype)
        data = values.tobytes("F")
    else:
        dtype, block = np.dtype(rng.choice(["u4", "u8"])), tuple(rng.choices(range(1, 10), k=3))
        labels = random_values(rng, (2 ** rng.randrange(11),), dtype) | 1
        values = np.random.default_rng(rng.getrandbits(32)).choice(labels, shape)
        data = segmentation_chunk(values, block)
    gzipped, full = (
        rng.random() < 0.3,
        (*(size + rng.choice([0, 5]) for size in shape[:3]), shape[3]),
    )
    codec = ScaleCodec(full, dtype, encoding, block, gzipped)
    return Sample(codec, gzip.compress(data) if gzipped else data, values)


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


KINDS = {
    **{name: lambda rng, most, name=name: dense(rng, most, [name]) for name in STEPS},
    "plain": lambda rng, most: dense(rng, most, []),
    "chain": dense,
    "n5": n5,
    "clipped": lambda rng, most: precomputed(rng, most, "raw"),
    "labels": lambda rng, most: precomputed(rng, most, "compressed_segmentation"),
}
