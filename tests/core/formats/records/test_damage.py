"""Bad input gives Damaged with a cause, and spoils no more than it must."""

import gzip
import hashlib
import json
import random
import struct
from contextlib import suppress

import bagz
import pytest

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, NotFound, TooLarge
from arrayfs.core.namespace import registry
from arrayfs.core.verify.audit import Audit
from tests.core.formats.records.support import (
    FIXTURES,
    example,
    frame,
    objects_of,
    point,
    write_granular,
)
from tests.support.inprocess import open_paths

EXAMPLES = [example({"n": [n, -n], "f": [n / 2], "b": [b"ab", b"\xff"]}) for n in range(6)]


@pytest.fixture
def objects(tmp_path):
    write_granular(tmp_path / "d", 9)
    return objects_of(tmp_path / "d")


async def verify(paths, path):
    audit = Audit(registry.verifiers())
    return await audit.verify((await paths.node(path)).content), list(audit.faults)


@pytest.mark.parametrize(
    ("change", "spoilt"),
    [
        (lambda ends: [*ends[:4], 1 << 62, *ends[5:]], {4, 5}),
        (lambda ends: [*ends[:3], ends[4], ends[3], *ends[5:]], {3, 4, 5}),
    ],
)
async def test_bad_offsets_spoil_only_their_records(objects, change, spoilt):
    objects["d/blob.idx"] = struct.pack("<9Q", *change(struct.unpack("<9Q", objects["d/blob.idx"])))
    async with open_paths(objects) as paths:
        for number in range(9):
            assert await paths.read(f"d@/records/{number}/id.json") == b"%d\n" % number
            if number in spoilt:
                with pytest.raises(Damaged, match=rf"record {number}: .*blob\.idx"):
                    await paths.read(f"d@/records/{number}/blob.bin")
            else:
                assert await paths.read(f"d@/records/{number}/blob.bin") == point(number)["blob"]
        digest, faults = await verify(paths, "d@")
        assert digest is None
        assert [fault.partition(":")[0] for fault in faults] == [f"record {n}" for n in spoilt]


async def test_a_value_that_does_not_decode(objects):
    objects["d/meta.bag"] = b"\xc1" + objects["d/meta.bag"][1:]
    objects["d/text.bag"] = objects["d/text.bag"][:-1] + b"\xff"
    async with open_paths(objects) as paths:
        assert "meta.bin" in await paths.list("d@/records/0")
        with pytest.raises(Damaged, match=r"record 0, 'meta': .*meta\.bag: not valid msgpack"):
            await paths.read("d@/records/0/meta.json")
        _, faults = await verify(paths, "d@")
        assert len(faults) == 2 and "record 8, 'text'" in faults[1]


async def test_verify_gives_the_digest_of_the_stream(objects):
    async with open_paths(objects) as paths:
        expected = hashlib.sha256(await paths.read("d@/shuffle=1/stream.tar")).hexdigest()
        assert await verify(paths, "d@/shuffle=1") == (expected, [])


@pytest.mark.parametrize("key", ["../secret", "a/../../secret", "/secret", "a\0b"])
async def test_no_column_leads_out_of_the_folder(key):
    objects = {"secret.bag": b"s", "secret.idx": struct.pack("<Q", 1), "d/other.bag": b""}
    async with open_paths(objects | {"d/spec.json": json.dumps({key: "bytes"}).encode()}) as paths:
        with pytest.raises(Damaged, match=r"spec\.json: .*leads out"):
            await paths.node("d@")


@pytest.mark.parametrize(
    ("spoil", "readable", "cause"),
    [
        (lambda data: data[:-3], 5, "truncated"),
        (lambda data: data + b"\1\2", 6, "truncated"),
        (lambda data: data + bytes(30), 6, "checksum of the length"),
        (lambda data: data + frame(bytes(99))[:12], 6, "truncated"),
        (lambda data: gzip.compress(data)[:-4], 6, "truncated"),
    ],
)
async def test_a_tfrecord_that_breaks_off(spoil, readable, cause):
    async with open_paths({"a": spoil(b"".join(map(frame, EXAMPLES)))}) as paths:
        assert await paths.read(f"a@/records/{readable - 1}/value.bin") == EXAMPLES[readable - 1]
        with pytest.raises(Damaged, match=f"/a: record {readable} .*{cause}"):
            await paths.read("a@/stream.tar")


async def test_compressed_records_are_capped(tmp_path, monkeypatch):
    with bagz.Writer(str(tmp_path / "a.bagz")) as writer:
        for size in *[10] * 8, *[900_000] * 8, 2_000_000:
            writer.write(bytes(size))
    monkeypatch.setattr(limits, "VALUE_BYTES", 1 << 20)
    async with open_paths(tmp_path) as paths:
        assert len(await paths.read("a.bagz@/slice=:16/stream.tar")) > 8 * 900_000
        with pytest.raises(Damaged, match="record 16"):
            await paths.read("a.bagz@/stream.tar")


def mutate(rng, data):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 1] = rng.randbytes(1)
        case 2:
            data[at // 8 * 8 : at // 8 * 8 + 8] = struct.pack("<Q", 2 ** rng.randrange(65) - 1)
        case 3:
            data[at:at] = rng.randbytes(rng.randrange(9))
    return bytes(data)


@pytest.mark.parametrize("kind", ["split", "0.19.0", "0.21.2", "bagz", "gzip", "example"])
async def test_fuzzing(objects, tmp_path, kind):
    if kind == "bagz":
        with bagz.Writer(str(tmp_path / "r.bagz")) as writer:
            for payload in EXAMPLES:
                writer.write(payload)
        objects = {"d/r.bagz": (tmp_path / "r.bagz").read_bytes()}
    elif kind == "gzip":
        objects = {"d/r.tfrecord": gzip.compress(b"".join(map(frame, EXAMPLES)), mtime=0)}
    elif kind[0] == "0":
        objects = objects_of(FIXTURES / f"granular-{kind}")
    rng, outcomes = random.Random(kind), 0
    for _ in range(30):
        if kind == "example":  # Behind checksums that match, or the parser would never see it.
            spoilt = {"d/r.tfrecord": b"".join(frame(mutate(rng, each)) for each in EXAMPLES)}
        else:
            key = rng.choice(sorted(objects))
            spoilt = objects | {key: mutate(rng, objects[key])}
        async with open_paths(spoilt, memory=16 << 20) as paths:
            for path in "data.tar", "stream.jsonl", "columns", "records/1":
                with suppress(Damaged, TooLarge, NotFound):
                    await (paths.read if "." in path else paths.list)(f"d@/{path}")
                    outcomes += 1
    assert outcomes, "some mutations leave something to read"
