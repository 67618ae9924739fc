"""Small files that mean huge or endless ones, in every format."""

import bz2
import io
import json
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import google_crc32c
import msgpack
import numcodecs

from scripts.scenarios.harness import MIB
from scripts.scenarios.pattern import (
    LITTLE_ENDIAN,
    bag,
    codec,
    safetensors,
    sharding,
    zarr_metadata,
)

HUGE, DEEP = 1 << 62, 100_000
UNPACKED = 3 << 30  # Past every limit on what is decoded at once.
_BLOCK = bytes(4 * MIB)


@dataclass(frozen=True)
class Bomb:
    name: str
    objects: dict[str, bytes]
    path: str
    """The read that sets it off, from the folder of the objects."""
    slow: bool = False
    """It takes work up to a limit to know it for a bomb, so the short form leaves it out."""
    gzipped: bool = False
    """The last of the objects is stored with `Content-Encoding: gzip`."""
    harmless: bool = False
    """It has a small answer, which is as good as a refusal."""


def bombs() -> Iterator[Bomb]:
    for family in _zarr, _n5, _precomputed, _numpy, _checkpoints, _records, _views:
        yield from family()


@cache
def _deflated(start: bytes = b"") -> bytes:
    """Zeros after `start`. The stream has no end, but no reader should come so far."""
    packer = zlib.compressobj(9, wbits=-15)
    first = packer.compress(start) + packer.flush(zlib.Z_FULL_FLUSH)
    return first + (packer.compress(_BLOCK) + packer.flush(zlib.Z_FULL_FLUSH)) * (UNPACKED >> 22)


def _gzipped(start: bytes = b"") -> bytes:
    return b"\x1f\x8b\x08" + bytes(7) + _deflated(start)


def _zstd(states_size: bool) -> bytes:
    header = b"\xc0\x38" + struct.pack("<Q", UNPACKED) if states_size else b"\x00\x38"
    run = (128 << 10 << 3 | 2).to_bytes(3, "little") + b"\0"
    return b"\x28\xb5\x2f\xfd" + header + run * (UNPACKED >> 17) + b"\x01\0\0"


@cache
def _compressed() -> dict[str, bytes]:
    blosc = bytearray(numcodecs.Blosc().encode(_BLOCK))
    blosc[4:8] = struct.pack("<I", 2_000_000_000)
    return {
        "gzip": _gzipped(),
        "zlib": b"\x78\xda" + _deflated(),
        "bz2": bz2.compress(_BLOCK) * (UNPACKED >> 22),
        "lzma": lzma.compress(_BLOCK, preset=0) * (UNPACKED >> 22),
        "zstd": _zstd(False),
        "blosc": bytes(blosc),
        "lz4": struct.pack("<I", 2_000_000_000) + numcodecs.LZ4().encode(_BLOCK)[4:],
    }


def _json(**members: object) -> bytes:
    return json.dumps(members).encode()


def _nested_json(key: str) -> bytes:
    return b'{"%b": %b%b}' % (key.encode(), b"[" * DEEP, b"]" * DEEP)


def _wide_json(key: str) -> bytes:
    """Three bytes in the file, and 64 once parsed, for each of 10 million lists."""
    return b'{"%b": [%b[]]}' % (key.encode(), b"[]," * 10_000_000)


def _zarr() -> Iterator[Bomb]:
    def v3(
        name: str,
        shape: list[int],
        chunks: list[int],
        codecs: list[object],
        data: bytes = b"x",
        path: str = "",
        **options: bool,
    ) -> Bomb:
        key = "/".join(["c", *"0" * len(shape)])
        objects = {"zarr.json": zarr_metadata(shape, chunks, codecs), key: data}
        return Bomb(f"zarr: {name}", objects, path or "@/data.raw", **options)

    def v2(name: str, data: bytes = b"x", **members: object) -> Bomb:
        metadata = {"zarr_format": 2, "shape": [99], "chunks": [99], "dtype": "<u2", "order": "C"}
        metadata |= {"fill_value": 0, "compressor": None, "filters": None, **members}
        return Bomb(f"zarr v2: {name}", {".zarray": _json(**metadata), "0": data}, "@/data.raw")

    plain, zstd = [LITTLE_ENDIAN], [LITTLE_ENDIAN, codec("zstd", level=1)]
    for name, data in _compressed().items():
        yield v2(f"a {name} chunk", data, compressor={"id": name})
    yield v2("an element of 1 GB", dtype="|S1000000000", fill_value=None)
    yield v2("1,000 filters", filters=[{"id": "zlib"}] * 1000)
    yield v3("a zstd chunk that states its size", [99], [99], zstd, _zstd(True))
    yield v3("a chunk sent gzipped", [99], [99], zstd, _gzipped(), gzipped=True)
    shards = [sharding([9], zstd)]
    yield v3("a shard sent gzipped", [99], [99], shards, _gzipped(), gzipped=True, slow=True)
    yield v3("a chunk of 8 TiB", [1 << 40], [1 << 40], zstd, _zstd(False), "@/slice=:9/data.raw")
    yield v3("more than 8 EiB", [HUGE] * 3, [1] * 3, plain)
    yield v3("a size of 1,000 digits", [10**1000], [1], plain)
    yield v3("1,000 axes", [1] * 1000, [1] * 1000, plain)
    yield v3(
        "a shard of 2^40 chunks",
        [1 << 40],
        [1 << 40],
        [sharding([1], plain)],
        path="@/slice=:9/data.raw",
    )
    yield v3(
        "a mean of 2^60 chunks", [1 << 60], [1], plain, path=f"@/downsample={1 << 60}/data.raw"
    )
    nested: list[object] = [*plain]
    for _ in range(100):
        nested = [sharding([1], nested)]
    yield v3("shards 100 deep", [1], [1], nested)
    yield Bomb("zarr: nested JSON", {"zarr.json": _nested_json("attributes")}, "@/info.json")
    yield Bomb("zarr: wide JSON", {"zarr.json": _wide_json("attributes")}, "@/info.json", slow=True)
    yield Bomb("zarr: JSON sent gzipped", {"zarr.json": _gzipped()}, "@/info.json", gzipped=True)


def _n5() -> Iterator[Bomb]:
    def n5(name: str, size: int, method: str, block: bytes) -> Bomb:
        attributes = _json(
            dimensions=[size], blockSize=[size], dataType="uint8", compression={"type": method}
        )
        return Bomb(
            f"N5: {name}", {"attributes.json": attributes, "0": block}, "@/slice=:9/data.raw"
        )

    header = struct.pack(">HHI", 0, 1, 99)
    for method, name in {"gzip": "gzip", "bzip2": "bz2", "xz": "lzma", "zstd": "zstd"}.items():
        yield n5(f"a {method} block", 99, method, header + _compressed()[name])
    lz4 = struct.pack("<8sBIII", b"LZ4Block", 0x2F, 9, 2_000_000_000, 0) + bytes(9)
    yield n5("an lz4 block", 99, "lz4", header + lz4)
    yield n5(
        "a block that claims 4 GB", 99, "gzip", struct.pack(">HHI", 0, 1, 4 * 10**9) + _gzipped()
    )
    yield n5("a block of 1 TiB", 1 << 40, "gzip", header + _gzipped())
    yield Bomb("N5: nested JSON", {"attributes.json": _nested_json("dimensions")}, "@/info.json")


def _precomputed() -> Iterator[Bomb]:
    def volume(
        name: str,
        data: bytes,
        key: str = "0-8_0-8_0-8",
        dtype: str = "uint8",
        gzipped: bool = False,
        **members: object,
    ) -> Bomb:
        scale = {"key": "s", "size": [8] * 3, "chunk_sizes": [[8] * 3], "resolution": [1] * 3}
        scale |= {"encoding": "raw", **members}
        info = _json(type="image", data_type=dtype, num_channels=1, scales=[scale])
        objects = {"info": info, f"s/{key}": data}
        return Bomb(f"precomputed: {name}", objects, "@/slice=:4,:4,:4/data.raw", gzipped=gzipped)

    def png_part(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = png_part(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 0, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + png_part(b"IDAT", _compressed()["zlib"])
    yield volume("a png of 60,000²", png + png_part(b"IEND", b""), encoding="png")
    jpeg = bytes.fromhex("ffd8 ffc0000b08 ea60 ea60 01011100 ffda0008 01010000 3f00 00 ffd9")
    yield volume("a jpeg of 60,000²", jpeg, encoding="jpeg")
    yield volume("a chunk sent gzipped", _gzipped(), gzipped=True)
    yield volume("a .gz chunk", _gzipped(), "0-8_0-8_0-8.gz")
    yield volume(
        "segmentation blocks of 2^60",
        bytes(99),
        dtype="uint64",
        encoding="compressed_segmentation",
        compressed_segmentation_block_size=[1 << 20] * 3,
    )
    shards = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", "preshift_bits": 0}
    shards |= {"minishard_bits": 0, "shard_bits": 0, "minishard_index_encoding": "gzip"}
    shard = struct.pack("<QQ", 0, len(_gzipped())) + _gzipped()
    yield volume("a gzipped minishard index", shard, "0.shard", sharding=shards)
    yield volume("2^32 minishards", shard, "0.shard", sharding=shards | {"minishard_bits": 32})
    yield volume("2^177 chunks", shard, "0.shard", sharding=shards, size=[HUGE] * 3)


def _npy(descr: str, shape: str) -> bytes:
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x02\0" + struct.pack("<I", len(header)) + header


def _zip(members: dict[str, bytes], deflated_size: int = 0) -> bytes:
    """With `deflated_size`, the members are deflate streams that claim to hold so many bytes."""
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        for member in archive.filelist if deflated_size else ():
            member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, deflated_size
    return out.getvalue()


def _file(name: str, file: str, data: bytes, path: str = "info.json", slow: bool = False) -> Bomb:
    return Bomb(name, {file: data}, f"{file}@/{path}", slow)


def _numpy() -> Iterator[Bomb]:
    yield _file("npy: more than 8 EiB", "a.npy", _npy("'<u8'", f"({HUGE}, {HUGE})"), "data.raw")
    yield _file("npy: a nested header", "a.npy", _npy("[" * DEEP + "]" * DEEP, "()"))
    yield _file("npy: a header of operators", "a.npy", _npy("'u1'", "-" * DEEP + "1"))
    yield _file("npy: an element of 2 GB", "a.npy", _npy("[('a', 'u1', (2000000000,))]", "()"))
    endless = _npy("'u1'", f"({1 << 40}, 0)") + bytes(9)
    yield replace(_file("npy: 2^40 empty rows as CSV", "a.npy", endless, "data.csv"), harmless=True)
    lying = _zip({"a.npy": _deflated(_npy("'u1'", "(99,)"))}, 300)
    yield _file("npz: a member longer than it says", "a.npz", lying, "a/data.raw")
    far = _zip({"a.npy": _deflated(_npy("'u1'", f"({1 << 50},)"))}, 1 << 51)
    yield _file("npz: the end of a member of 1 PiB", "a.npz", far, "a/slice=-9:/data.raw")


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _checkpoints() -> Iterator[Bomb]:
    def torch(name: str, pickle: bytes, deflated_size: int = 0, slow: bool = False) -> Bomb:
        archive = _zip({"m/data.pkl": pickle}, deflated_size)
        return _file(f"PyTorch: {name}", "m.pt", archive, "t/data.raw", slow)

    name = "m.safetensors"
    tensor = {"dtype": "U8", "shape": [HUGE, HUGE, 4], "data_offsets": [0, 0]}
    yield _file("safetensors: a size that overflows", name, safetensors({"t": tensor}))
    yield _file("safetensors: a header of 4 EiB", name, struct.pack("<Q", HUGE) + b'{"t":')
    yield _file("safetensors: nested JSON", name, safetensors(_nested_json("t")))
    yield _file("safetensors: wide JSON", name, safetensors(_wide_json("t")), slow=True)
    yield _file("a shard index: nested JSON", f"{name}.index.json", _nested_json("weight_map"))
    yield _file(
        "a shard index: wide JSON", f"{name}.index.json", _wide_json("weight_map"), slow=True
    )
    yield _file(
        "bintensors: 2^62 tensors", "m.bt", safetensors(b"\0\xfd" + struct.pack("<Q", HUGE))
    )

    yield torch("a deflated pickle", _deflated(b"\x80\x02"), UNPACKED)
    yield torch("a string of 4 EiB", b"\x80\x04\x8d" + struct.pack("<Q", HUGE))
    yield torch("nested lists", b"\x80\x02" + b"]" * 20_000 + b"a" * 19_999 + b".")
    yield replace(torch("a list that holds itself", b"\x80\x02]q\0h\0a."), harmless=True)
    yield torch("lists that double 99 times", b"\x80\x02]q\0" + b"0](h\0h\0eq\0" * 99 + b".")
    yield torch("10 million lists", b"\x80\x02" + b"]" * 10_000_000 + b".", slow=True)

    snappy = b"\xff\xff\xff\xff\x0f\4xy\x01"
    footer = bytes([0, len(snappy) - 1] * 2).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    yield _file("TensorFlow: a Snappy block", "c.index", snappy + _masked_crc(snappy) + footer)

    body = b"\0\x01" + _zstd(False)
    manifest = bytes.fromhex("0cdb3a2a") + struct.pack("<Q", len(body) + 16) + body
    manifest += struct.pack("<I", google_crc32c.value(manifest))
    objects = {"_METADATA": _json(tree_metadata={}), "manifest.ocdbt": manifest}
    yield Bomb("Orbax: a zstd manifest", objects, "@/info.json")
    yield Bomb("Orbax: nested JSON", objects | {"_METADATA": _nested_json("a")}, "@/info.json")
    for kind, tree, slow in ("nested", _nested_msgpack(), False), ("wide", _wide_msgpack(), True):
        objects = {"checkpoint": b"\x81\xa1a" + tree, "a.b/.zarray": b"{}"}
        yield Bomb(f"T5X: {kind} msgpack", objects, "@/info.json", slow)


def _nested_msgpack() -> bytes:
    return b"\x91" * DEEP + b"\0"


@cache
def _wide_msgpack() -> bytes:
    return b"\xdd" + struct.pack(">I", 10_000_000) + b"\x90" * 10_000_000


def _records() -> Iterator[Bomb]:
    def granular(name: str, kind: str, value: bytes, path: str, slow: bool = False) -> Bomb:
        objects = {
            "spec.json": _json(v=kind),
            "v.bag": value,
            "v.idx": struct.pack("<Q", len(value)),
        }
        return Bomb(f"Granular: {name}", objects, f"@/{path}", slow)

    value = "records/0/value.bin"
    yield _file("bagz: a zstd record", "a.bagz", bag([_zstd(False)]), value, slow=True)
    yield _file("bagz: a record that states its size", "a.bagz", bag([_zstd(True)]), value)
    yield _file("bag: a record of 4 EiB", "a.bag", b"x" + struct.pack("<QQ", HUGE, 1), value)
    for name, size in ("4 EiB", HUGE), ("2 GiB", 2 << 30):
        header = struct.pack("<Q", size) + _masked_crc(struct.pack("<Q", size))
        yield _file(f"TFRecord: a record of {name}", "a.tfrecord", header + bytes(99), value)
        yield _file(
            f"TFRecord: {name}, gzipped", "a.tfrecord.gz", _gzipped(header), value, slow=True
        )
    yield granular("nested msgpack", "msgpack", _nested_msgpack(), "records/0/v.json")
    yield granular("wide msgpack", "msgpack", _wide_msgpack(), "records/0/v.json", slow=True)
    yield granular(
        "a list that claims 4 billion items", "msgpack", b"\xdd\xff\xff\xff\xff", "stream.jsonl"
    )
    yield granular(
        "an absurd array", "array", msgpack.packb(["<u8", [HUGE] * 3, b""]), "records/0/v.npy"
    )
    endless = msgpack.packb(["<u8", [1 << 40, 0], b""])
    yield replace(
        granular("2^40 empty rows as JSON", "array", endless, "stream.jsonl"), harmless=True
    )
    yield Bomb(
        "Granular: nested JSON", {"spec.json": _nested_json("v"), "v.bag": b""}, "@/info.json"
    )


def _views() -> Iterator[Bomb]:
    def view(name: str, path: str, **saved: object) -> Bomb:
        objects = {f"{key}.view.json": json.dumps(each).encode() for key, each in saved.items()}
        return Bomb(f"views: {name}", objects | {"a.npy": _npy("'u1'", "(1,)") + bytes(9)}, path)

    side = 1 << 30
    wide = f"a.npy@/broadcast={side},{side}"
    yield view("more than 8 EiB", f"a.npy@/broadcast={HUGE},{HUGE}/data.raw")
    for method in "mean", "median":
        yield view(f"a {method} of 2^60", f"{wide}/downsample={side},{side},{method}/data.raw")
    for encoding in "png", "csv":
        yield view(f"2^60 values as {encoding}", f"{wide}/data.{encoding}")
    yield view("200 in a row", "a.npy@/" + "cast=int8/" * 200 + "data.raw")
    yield view("one that names itself", "v.view.json@/data.raw", v={"path": "v.view.json"})
    layers = {f"v{n}": {"concatenate": [f"v{n + 1}.view.json"] * 99} for n in range(6)}
    yield view("99^6 parts", "v0.view.json@/data.raw", **layers, v6={"path": "a.npy"})
    yield _file("views: nested JSON", "v.view.json", _nested_json("stack"))
