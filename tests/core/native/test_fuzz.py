"""Damaged chunks give `Damaged`, or what the real library reads. Run it under the sanitizers too.

FUZZ_ROUNDS makes it longer.
"""

import os
import random
import zlib
from contextlib import suppress

import numcodecs
import numpy as np
import pytest

from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs.compression import DECOMPRESSORS, zstd
from arrayfs.core.codecs.delivery import casting, copying
from tests.core.native import chunks
from tests.core.native.chunks import random_selection

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "20"))
MUTATIONS = 40
EDGES = [0, 1, 2, 15, 16, 127, 128, 255, 256, 0xFFFF, 0xFFFFFF, 2**31 - 1, 2**31, 2**32 - 1]


def mutated(rng, stored):
    """In memory of exactly its size, so that the address sanitizer sees a read past its end."""
    data = bytearray(stored)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([4, 16, 64, len(data)])) or 1)
        how, word = rng.randrange(10), slice(at - at % 4, at - at % 4 + 4)
        if how < 3:
            data[at : at + 1] = rng.randbytes(1)
        elif how < 5 and data:
            data[rng.choice([at, at, -1 - at])] ^= 1 << rng.randrange(8)
        elif how < 8:
            near = int.from_bytes(data[word], "little") + rng.randint(-8, 8)
            number = rng.choice([*EDGES, len(data), *[near] * 8]) % 2**32
            data[word] = number.to_bytes(4, rng.choice(["little", "little", "big"]))
        elif how == 8:
            del data[rng.choice([at, -1 - at]) :]
        else:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
    return np.frombuffer(data, np.uint8).copy().data


@pytest.mark.parametrize("kind", chunks.KINDS)
def test_a_part_of_a_damaged_chunk_is_refused_or_agrees_with_the_whole(kind):
    for seed in range(ROUNDS):
        rng = random.Random(f"{kind} {seed}")
        codec, stored, values = chunks.KINDS[kind](rng, 4000)
        cast = casting(values.dtype, np.dtype("f8"))
        for _ in range(MUTATIONS):
            data, whole = mutated(rng, stored), None
            with suppress(Damaged):
                whole = codec.decode(data, values.shape)[(*map(slice, values.shape), ...)]
            wanted, expected = random_selection(rng, values if whole is None else whole)
            casts = cast and rng.random() < 0.3
            out = np.empty(expected.shape, "f8" if casts else values.dtype, rng.choice("CCF"))
            try:
                delivery = cast if casts else copying(values.dtype)
                codec.native.decode_into(data, values.shape, wanted, delivery, out)
            except Damaged:
                assert whole is None, seed
            else:
                assert whole is None or casts or out.tobytes() == expected.tobytes(), seed


def inflate(window, data):
    parts = []
    while data.strip(b"\0"):
        member = zlib.decompressobj(window)
        parts.append(member.decompress(data))
        assert member.eof
        data = member.unused_data
    return b"".join(parts)


def unzstd(data):
    parts = []
    while data.strip(b"\0"):
        size = zstd.get_frame_size(data)
        parts.append(zstd.decompress(data[:size]))
        data = data[size:]
    return b"".join(parts)


ORACLES = {
    "blosc": numcodecs.blosc.decompress,
    "gzip": lambda data: inflate(31, data),
    "lz4": numcodecs.lz4.decompress,
    "zlib": lambda data: inflate(15, data),
    "zstd": unzstd,
}


@pytest.mark.parametrize("name", ORACLES)
def test_damaged_data_is_refused_or_read_as_the_library_reads_it(name):
    compared = 0
    for seed in range(ROUNDS):
        rng = random.Random(f"{name} {seed}")
        plain = chunks.compressible(rng, (rng.choice([40, 1000, 40_000]),), "u2").tobytes()
        _, stored = chunks.encode(rng, name, plain)
        if name == "zstd":  # Without a checksum, its versions make different things of damage.
            stored = chunks.in_members(rng, numcodecs.Zstd(checksum=True).encode, plain)
        for _ in range(MUTATIONS):
            data = mutated(rng, stored)
            try:
                found = DECOMPRESSORS[name](data, len(plain) * rng.choice([1, 2]))
                expected = ORACLES[name](bytes(data))
            except (Damaged, RuntimeError, ValueError, zlib.error, zstd.ZstdError):
                continue  # Libraries differ in how much they check of what they do not need.
            holds_zstd = name == "blosc" and data[2] >> 5 == 4  # There it has no checksum.
            assert len(found) == len(expected) if holds_zstd else bytes(found) == expected, seed
            compared += 1
    assert compared
