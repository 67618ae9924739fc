"""Precomputed volumes, written by TensorStore and compared with what it reads back."""

import bz2
import gzip
import io
import json
import lzma
import random
import struct
from contextlib import suppress

import cramjam
import numpy as np
import pytest
import tensorstore as ts
from PIL import Image

import arrayfs
from arrayfs.core.base.errors import BadRequest, Damaged, NotFound, ReadOnly, TooLarge
from arrayfs.core.numeric import regions
from arrayfs.core.runtime.context import STREAMING
from tests.core.api.support import reach
from tests.core.formats.checkpoints.helpers import audit
from tests.core.formats.stores import CountingBackend, load, under
from tests.support.inprocess import open_paths
from tests.support.samples import assert_holds, ramp

SEGMENTATION = {"encoding": "compressed_segmentation"}
BLOCK = "compressed_segmentation_block_size"
CUBE = ramp((13, 9, 6, 1))
FIRST = "s/0-8_0-4_0-4"


def sharding(preshift=0, minishard=1, shard=1, hash="identity", index="raw", data="raw"):
    return {
        "@type": "neuroglancer_uint64_sharded_v1",
        "preshift_bits": preshift,
        "minishard_bits": minishard,
        "shard_bits": shard,
        "hash": hash,
        "minishard_index_encoding": index,
        "data_encoding": data,
    }


def written(values, at=..., **scale):
    """The objects, and TensorStore's array."""
    defaults = {"key": "s", "encoding": "raw", "size": values.shape[:3], "chunk_size": [8, 4, 4]}
    volume = {"type": "image", "data_type": values.dtype.name, "num_channels": values.shape[3]}
    spec = {"driver": "neuroglancer_precomputed", "kvstore": "memory://"}
    scale = defaults | {"resolution": [4, 4, 40]} | scale
    spec |= {"multiscale_metadata": volume, "scale_metadata": scale}
    array = ts.open(spec, create=True).result()
    array[at] = values
    return {key.decode(): array.kvstore[key] for key in array.kvstore.list().result()}, array


def volume(values, **scale):
    return written(values, **scale)[0]


def with_scale(objects, **changes):
    info = json.loads(objects["info"])
    info["scales"][0] |= changes
    return objects | {"info": json.dumps(info).encode()}


def labels(shape, dtype, count, seed=0):
    chance = np.random.default_rng(seed)
    table = chance.integers(1, np.iinfo(dtype).max, count, dtype)
    # Fewer labels at low x, so that one chunk holds blocks of many widths.
    limits = np.geomspace(1, count, shape[0]).astype(int).reshape(-1, 1, 1, 1)
    return table[chance.integers(0, limits, shape)]


async def assert_reads_as_tensorstore(values, **scale):
    objects, array = written(values, **scale)
    np.testing.assert_array_equal(await load(objects), array.read().result(), strict=True)


async def test_offsets_channels_and_units():
    values = ramp((13, 9, 6, 3), "float32")
    async with open_paths(volume(values, voxel_offset=[-5, 100, 3])) as paths:
        np.testing.assert_array_equal(await paths.load("@"), values, strict=True)
        info = await paths.info("@")
    assert info["origin"] == [-5, 100, 3, 0]
    assert info["labels"] == ["x", "y", "z", "channel"]
    assert info["units"] == ["4 nm", "4 nm", "40 nm", None]
    assert (info["scales"], info["chunks"]) == (["s"], [8, 4, 4, 3])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
async def test_png(dtype, channels):
    await assert_reads_as_tensorstore(
        labels((13, 9, 6, channels), dtype, 999), encoding="png", png_level=6
    )


async def test_png_with_a_palette():
    values = ramp((8, 4, 4, 3), "uint8") % 2 * 200
    picture, stored = Image.fromarray(values.transpose(2, 1, 0, 3).reshape(4, 32, 3)), io.BytesIO()
    picture.quantize(8).save(stored, "png")
    objects = volume(values, encoding="png", png_level=6) | {FIRST: stored.getvalue()}
    np.testing.assert_array_equal(await load(objects), values)


@pytest.mark.parametrize("channels", [1, 3])
async def test_jpeg(channels):
    objects, array = written(ramp((13, 9, 6, channels), "uint8"), encoding="jpeg")
    np.testing.assert_allclose(await load(objects), array.read().result().astype(int), atol=2)


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize(
    ("shape", "chunk", "block"),
    [
        ((70, 19, 9, 1), [64, 16, 8], [8, 8, 8]),
        ((70, 64, 48, 1), [64, 64, 48], [4, 8, 16]),
        ((21, 10, 7, 3), [11, 9, 5], [3, 5, 2]),
        ((5, 4, 3, 2), [4, 4, 4], [1, 1, 1]),
        ((5, 4, 3, 1), [4, 4, 4], [8, 8, 8]),
    ],
)
async def test_compressed_segmentation(dtype, shape, chunk, block):
    values = labels(shape, dtype, 5000)
    objects = volume(values, chunk_size=chunk, **SEGMENTATION, **{BLOCK: block})
    chance = random.Random(0)
    async with open_paths(objects) as paths:
        np.testing.assert_array_equal(await paths.load("@"), values, strict=True)
        array = (await paths.node("@")).content
        for _ in range(15):
            region = tuple(range(chance.randrange(n), n, chance.choice([1, 2, 11])) for n in shape)
            out = np.empty(regions.shape_of(region), dtype, chance.choice("CF"))
            await array.read_with(region, out, STREAMING)  # It decodes only the blocks it needs.
            np.testing.assert_array_equal(out, values[regions.as_index(region)])


async def test_segmentation_with_32_bit_indices_and_a_shared_table():
    """A writer needs over 65,536 labels in a block to use this width, so it is made by hand."""
    values = np.array([7, 2**40, 9, 9], "uint64").reshape(4, 1, 1, 1)
    objects = volume(values, **SEGMENTATION, **{BLOCK: [2, 1, 1]})
    chunk = struct.pack("<8I3Q", 1, 7 | 32 << 24, 4, 7, 0, 2, 1, 0, 9, 2**40, 7)
    np.testing.assert_array_equal(await load(objects | {"s/0-4_0-1_0-1": chunk}), values)


async def test_random_shardings():
    chance = random.Random(0)
    for _ in range(25):
        shape = (*(chance.choice([3, 8, 16, 33]) for _ in range(3)), chance.choice([1, 2]))
        values = ramp(shape)
        values[chance.randrange(shape[0]) :] = 0
        spec = sharding(
            chance.choice([0, 1, 3]),
            chance.choice([0, 2, 9]),
            chance.choice([0, 1, 5]),
            chance.choice(["identity", "murmurhash3_x86_128"]),
            *chance.choices(["raw", "gzip"], k=2),
        )
        objects = volume(values, sharding=spec, voxel_offset=[3, -7, 0])
        np.testing.assert_array_equal(await load(objects), values, err_msg=str(spec))


async def test_a_patch_of_a_huge_volume_fetches_only_its_indexes_and_chunks():
    values = labels((256, 256, 8, 1), "uint64", 4)
    objects, _ = written(
        values,
        np.s_[20480:20736, 20480:20736, 20480:20488],
        size=[34432, 39552, 41408],
        chunk_size=[64, 64, 64],
        sharding=sharding(9, 6, 15, "identity", "gzip", "gzip"),
        **SEGMENTATION,
        **{BLOCK: [8, 8, 8]},
    )
    backend = CountingBackend(under("v", objects))
    async with open_paths(backend) as paths:
        patch = await paths.load("v@/slice=20490:20590,20490:20590,20483")
        np.testing.assert_array_equal(patch, values[10:110, 10:110, 3])
        # info, the shard index, a minishard index, four chunks that lie together, and info again.
        assert len(backend.downloads) == 5
        assert backend.fetched() < sum(backend.sizes.values()) // 4
        assert not (await paths.load("v@/slice=:100,:100,0")).any()
        assert len(backend.downloads) == 7


async def test_a_sweep_takes_small_chunks_a_minishard_at_a_time():
    values = ramp((32, 16, 16, 1))
    backend = CountingBackend(volume(values, sharding=sharding(3, 3, 0)))
    async with open_paths(backend) as paths:
        array, out = (await paths.node("@")).content, np.empty_like(values)
        for x in range(0, 32, 8):
            region = (range(x, x + 8), *regions.whole(out.shape[1:]))
            await array.read_with(region, out[x : x + 8], STREAMING)
    np.testing.assert_array_equal(out, values)
    assert len(backend.downloads) == 3 + 2 * 8
    assert backend.fetched() == sum(backend.sizes.values()) + backend.sizes["info"]


async def test_the_early_layout_of_shards_is_not_taken_for_zeros():
    objects = volume(CUBE, sharding=sharding(shard=0))
    objects["s/0.index"] = objects.pop("s/0.shard")
    with pytest.raises(Damaged, match=r"0\.index"):
        await load(objects)


async def test_a_shard_replaced_between_reads_is_read_afresh():
    backend = CountingBackend(volume(CUBE, sharding=sharding(shard=0)))
    async with open_paths(backend) as paths:
        np.testing.assert_array_equal(await paths.load("@/slice=:8,:4,:4"), CUBE[:8, :4, :4])
        changed = np.where(np.arange(13).reshape(-1, 1, 1, 1) < 8, 0, CUBE + 1)
        backend.put("s/0.shard", volume(changed, sharding=sharding(shard=0))["s/0.shard"])
        np.testing.assert_array_equal(await paths.load("@/slice=8:"), changed[8:])


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("br", cramjam.brotli.compress),
        ("zstd", cramjam.zstd.compress),
        ("xz", lzma.compress),
        ("bz2", bz2.compress),
    ],
)
async def test_chunks_under_cloud_volumes_suffixes(suffix, compress):
    values = CUBE.copy()
    values[8:] = 0
    objects = {
        key if key in ("info", FIRST) else f"{key}.{suffix}": (
            data if key in ("info", FIRST) else bytes(compress(data))
        )
        for key, data in volume(values).items()
    }
    np.testing.assert_array_equal(await load(objects), values)
    name = f"s/0-8_4-8_0-4.{suffix}"
    for broken in b"", objects[name][:-5], bytes(compress(bytes(2 << 20))):
        with pytest.raises(Damaged, match=name):
            await load(objects | {name: broken})


@pytest.mark.parametrize("suffix", ["", ".gz"])
async def test_chunks_in_the_nested_folders_of_neuroglancer_scripts(suffix):
    objects = volume(CUBE)
    for key in objects.keys() - {"info"}:
        data = objects.pop(key)
        objects[key.replace("_", "/") + suffix] = gzip.compress(data) if suffix else data
    np.testing.assert_array_equal(await load(objects), CUBE)
    async with open_paths(objects) as paths:
        found = await audit(paths, "@")
    assert (found.faults, found.strays, found.absent_chunks) == ({}, [], 0)


async def test_a_suffix_that_the_first_names_do_not_show(monkeypatch):
    monkeypatch.setattr("arrayfs.core.model.chunk_names._PAGE_NAMES", 2)
    objects = volume(CUBE)
    last = max(objects)
    objects[f"{last}.br"] = bytes(cramjam.brotli.compress(objects.pop(last)))
    np.testing.assert_array_equal(await load(objects), CUBE)


@pytest.mark.parametrize("separator", "_/")
def test_a_writer_never_misses_a_chunk_under_another_name(tmp_path, monkeypatch, separator):
    monkeypatch.setattr("arrayfs.core.model.chunk_names._PAGE_NAMES", 2)
    objects = volume(CUBE)
    last = max(objects)
    name = last.replace("_", separator)
    objects[f"{name}.gz"] = gzip.compress(objects.pop(last))
    for key, data in objects.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(data)
    with pytest.raises(ReadOnly, match="several ways"):
        arrayfs.open(tmp_path)[-1, -1, -1] = 1


def test_nor_in_a_bucket_that_is_too_large_to_list(gcs, monkeypatch):
    monkeypatch.setattr("arrayfs.core.model.chunk_names._PAGE_NAMES", 2)
    objects = volume(CUBE)
    last = max(objects)
    objects[f"{last}.gz"] = gzip.compress(objects.pop(last))
    for key, data in under("v", objects).items():
        gcs.put(key, data)
    with pytest.raises(ReadOnly, match="several ways"):
        arrayfs.open(f"{gcs.source}/v", **reach(gcs))[-1, -1, -1] = 1


def test_a_mount_reads_chunks_uploaded_with_a_content_encoding(gcs, mount):
    segments = labels((13, 9, 6, 1), "uint32", 9)
    objects = under("raw", volume(CUBE)) | under("shards", volume(CUBE, sharding=sharding()))
    objects |= under("seg", volume(segments, **SEGMENTATION, **{BLOCK: [4, 4, 4]}))
    objects[f"raw/{FIRST}.gz"] = objects.pop(f"raw/{FIRST}")
    for key, data in objects.items():
        gcs.put(key, gzip.compress(data), encoding="gzip")
    mnt = mount(gcs)
    for name, expected in ("raw", CUBE), ("shards", CUBE), ("seg", segments):
        assert_holds(mnt / f"{name}@", expected)


async def test_scales_by_number_and_key():
    objects = under("v", volume(CUBE)) | under("other", volume(CUBE[::2], key="a/b"))
    info = json.loads(objects["v/info"])
    coarse = json.loads(objects["other/info"])["scales"][0]
    info["scales"] += [coarse | {"key": "../../out"}, coarse | {"key": "../other/a/b"}]
    info["scales"][0]["encoding"] = "crackle"
    async with open_paths(objects | {"v/info": json.dumps(info).encode()}) as paths:
        assert (await paths.info("v@"))["scales"] == ["s", "../../out", "../other/a/b"]
        for view in "scale=2", "scale=-1", "scale=..%2Fother%2Fa%2Fb", "scale=0/scale=2":
            np.testing.assert_array_equal(await paths.load(f"v@/{view}"), CUBE[::2])
        with pytest.raises(Damaged, match="encoding 'crackle'"):
            await paths.load("v@")
        with pytest.raises(Damaged, match="out of the source"):
            await paths.node("v@/scale=1")
        with pytest.raises(BadRequest, match="levels are 0 to 2"):
            await paths.node("v@/scale=3")
        with pytest.raises(BadRequest, match="before any other view"):
            await paths.node("v@/slice=0/scale=0")


@pytest.mark.parametrize(
    "info", [b"", b"some notes", b"[1]", b'{"@type": "neuroglancer_legacy_mesh"}', b'{"scales": 1}']
)
async def test_another_kind_of_info_is_no_volume(info):
    with pytest.raises(NotFound):
        await load({"info": info})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"size": [1, 2]}, "size has 2 axes"),
        ({"chunk_sizes": []}, "chunk size is missing"),
        ({"encoding": "jpeg"}, "jpeg cannot hold 1 channels of uint16"),
        ({"encoding": "png"}, "not a png"),
        ({"key": "gs://elsewhere/s"}, "URL"),
        ({"sharding": sharding(hash="md5")}, "hash is 'md5'"),
        ({"sharding": sharding(minishard=99)}, "minishard_bits is 99"),
        ({"sharding": sharding(), "size": [1 << 30] * 3}, "64 bits"),
    ],
)
async def test_bad_metadata_is_named(changes, cause):
    with pytest.raises(Damaged, match=cause):
        await load(with_scale(volume(CUBE), **changes))


async def test_a_truncated_info_is_damage():
    with pytest.raises(Damaged, match="info: not valid JSON"):
        await load({"info": volume(CUBE)["info"][:-9]})


KINDS = {
    "raw": (CUBE, {}),
    "png": (CUBE, {"encoding": "png", "png_level": 6}),
    "jpeg": (CUBE.astype("uint8"), {"encoding": "jpeg"}),
    "segmentation": (labels(CUBE.shape, "uint64", 40), SEGMENTATION | {BLOCK: [4, 4, 4]}),
    "sharded": (CUBE, {"sharding": sharding(shard=0)}),
    "sharded-gzip": (CUBE, {"sharding": sharding(shard=0, index="gzip", data="gzip")}),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_cut_chunks_are_refused_and_mutants_raise_only_our_errors(kind):
    values, scale = KINDS[kind]
    objects, chance = volume(values, **scale), random.Random(0)
    name = FIRST if FIRST in objects else "s/0.shard"
    data = objects[name]
    for length in 0, 3, 20, len(data) // 2, len(data) - 16:
        with pytest.raises(Damaged, match=name):
            await load(objects | {name: data[:length]})
    for _ in range(40):
        mutant = bytearray(data)
        mutant[chance.randrange(chance.choice([40, len(data)]))] ^= 1 << chance.randrange(8)
        with suppress(Damaged, TooLarge):
            found = await load(objects | {name: bytes(mutant)})
            assert kind != "png" or (found == values).all()
