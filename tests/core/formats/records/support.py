"""Datasets for tests, and reading what the tree makes of them."""

import io
import struct
import tarfile
from pathlib import Path

import google_crc32c
import granular
import numpy as np

FIXTURES = Path(__file__).with_name("fixtures")
SPEC = {"blob": "bytes", "id": "i64", "meta": "msgpack", "text": "utf8", "x": "array"}


def point(number, size=100):
    return {
        "blob": np.random.default_rng(number).bytes(size + number % 7),
        "id": number,
        "meta": {"half": number / 2, "tags": ["ü", None]},
        "text": f'row {number}\n"é"\u2028',
        "x": np.arange(6, dtype=np.int16).reshape(2, 3) + number % 1000,
    }


def write_granular(folder, count, size=100, shardlen=None):
    """With today's Granular."""
    if shardlen:
        writer = granular.ShardedDatasetWriter(folder, SPEC, granular.encoders, shardlen)
    else:
        writer = granular.DatasetWriter(folder, SPEC, granular.encoders)
    with writer:
        for number in range(count):
            writer.append(point(number, size), flush=False)


def objects_of(folder, under="d"):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {f"{under}/{file.relative_to(folder)}": file.read_bytes() for file in files}


def members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def numbers_in(tar):
    return list(dict.fromkeys(int(name.partition(".")[0]) for name in members(tar)))


def permutation(length, seed, epoch=0):
    return np.random.default_rng([seed, epoch]).permutation(length).tolist()


def frame(payload):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, content):
    return varint(number * 8 + 2) + varint(len(content)) + content


def feature(items, packed=True):
    if isinstance(items[0], bytes):
        return field(1, b"".join(field(1, item) for item in items))
    if isinstance(items[0], float):
        kind, tag, parts = 2, b"\x0d", [struct.pack("<f", item) for item in items]
    else:
        kind, tag, parts = 3, b"\x08", [varint(item) for item in items]
    return field(kind, field(1, b"".join(parts)) if packed else tag + tag.join(parts))


def map_field(number, messages):
    entries = (field(1, key.encode()) + field(2, message) for key, message in messages.items())
    return field(number, b"".join(field(1, entry) for entry in entries))


def example(features, packed=True):
    """A `tf.train.Example` of lists of bytes, floats or ints."""
    return map_field(1, {key: feature(items, packed) for key, items in features.items()})


def feature_lists(lists):
    """What follows an Example to make it a `tf.train.SequenceExample`."""
    steps = {key: [field(1, feature(step)) for step in each] for key, each in lists.items()}
    return map_field(2, {key: b"".join(each) for key, each in steps.items()})
