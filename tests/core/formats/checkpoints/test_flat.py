"""safetensors and bintensors: reading, names, shards, conversion and bad input."""

import json

import bintensors.numpy
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from arrayfs.core.base.errors import BadRequest, Damaged, NotFound
from tests.core.formats.checkpoints.helpers import audit, handmade, tensors_of
from tests.support.inprocess import open_paths

RANDOM = np.random.default_rng(0)
MODEL = {
    "enc.weight": RANDOM.normal(size=(300, 70)).astype("float32"),
    "enc.mask": RANDOM.random(7) > 0.5,
    "dec.weight": RANDOM.normal(size=(3, 5)).astype("float16"),
    "dec.steps": np.array(9, "int64"),
    "empty": np.zeros((0, 4), "float64"),
}
LIBRARIES = {"safetensors": safetensors.numpy, "bt": bintensors.numpy}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


@pytest.mark.parametrize("source", LIBRARIES)
@pytest.mark.parametrize("target", LIBRARIES)
async def test_the_real_libraries_agree_both_ways(source, target):
    async with open_paths({"m.dat": LIBRARIES[source].save(MODEL, {"by": "é"})}) as paths:
        assert_same({name: await paths.load(f"m.dat@/{name}") for name in MODEL}, MODEL)
        converted = await paths.read(f"m.dat@/data.{target}", step=1001)
        assert len(converted) == (await paths.node(f"m.dat@/data.{target}")).size
        assert_same(LIBRARIES[target].load(converted), MODEL)
        chosen = await paths.read(f"m.dat@/select=enc,dec.s/cast=float16/data.{target}")
    expected = {name: MODEL[name] for name in ("enc.mask", "dec.steps")}
    expected["enc.weight"] = MODEL["enc.weight"].astype("float16")
    assert_same(LIBRARIES[target].load(chosen), expected)
    async with open_paths({"again": converted}) as paths:
        assert (await paths.info("again@"))["metadata"] == {"by": "é"}


async def test_the_older_bintensors_layout():
    header = bytes.fromhex("00 01 00 02 02 02 00 04 01 08") + b"weight_1\0     "
    async with open_paths({"old": handmade(header, b"\1\0\0\1")}) as paths:
        np.testing.assert_array_equal(await paths.load("old@/weight_1"), np.eye(2, dtype=bool))


async def test_an_array_is_a_safetensors_file_too():
    async with open_paths({"m": safetensors.numpy.save(MODEL)}) as paths:
        path = "m@/enc.weight/shard=3,8,1/cast={}/data.safetensors"
        (found,) = tensors_of(await paths.read(path.format("bfloat16"))).values()
        with pytest.raises(BadRequest, match="use cast=complex64"):
            await paths.node(path.format("complex128"))
    expected = np.array_split(MODEL["enc.weight"], 8, 1)[3].astype(ml_dtypes.bfloat16)
    assert found == {"dtype": "BF16", "shape": [300, 9], "data": expected.tobytes()}


async def test_any_name_gets_a_path_that_the_listing_shows():
    names = ["", ".", "..", "a", "a/b", "a/data.npy", "a/data.bt", "x//y", "/", "info.json"]
    names += ["cast=int8", "%2F", "n" * 300, "n" * 301, "d/" * 3000, "g/data.bt", "层\n\0", "q@"]
    model = {name: np.array([number], "int16") for number, name in enumerate(names)}
    async with open_paths({"m": safetensors.numpy.save(model)}) as paths:
        tensors = (await paths.info("m@"))["tensors"]
        assert tensors["a/b"]["path"] == "a/b"
        for name, array in model.items():
            here = "m@"
            for part in tensors[name]["path"].split("/"):
                assert len(part.encode()) <= 255
                assert part in await paths.list(here)
                here += "/" + part
            assert len(here) < 2000
            assert await paths.load(here) == array
        assert_same(safetensors.numpy.load(await paths.read("m@/data.safetensors")), model)
        assert (await paths.info("m@/select=a%2Fb"))["tensors"].keys() == {"a/b"}
        assert (await paths.info("m@/x"))["tensors"].keys() == {"/y"}


async def test_a_type_that_cannot_be_shown_hides_no_other():
    header = {"four": entry(0, 2, [4], "F4"), "new": entry(2, 3, [9], "Q9"), "ok": entry(3, 4)}
    async with open_paths({"m": handmade(header, b"abcd")}) as paths:
        assert await paths.list("m@") == ["info.json", "ok"]
        with pytest.raises(Damaged, match="'Q9' is unknown"):
            await paths.node("m@/new")
        assert tensors_of(await paths.read("m@/omit=new/data.safetensors"))["four"] == {
            "dtype": "F4",
            "shape": [4],
            "data": b"ab",
        }
        with pytest.raises(BadRequest, match="bintensors has no float4"):
            await paths.node("m@/omit=new/data.bt")


@pytest.mark.parametrize("view", ["select=", "select=nothing", "cast=U4", "cast=nonsense"])
async def test_a_bad_view_is_refused(view):
    async with open_paths({"m": safetensors.numpy.save(MODEL)}) as paths:
        with pytest.raises(BadRequest):
            await paths.node(f"m@/{view}")


BAD = {
    "100000001 bytes, is over the limit of 100000000": (100_000_001).to_bytes(8, "little") + b"{}",
    "gap, or hole, of 1 bytes between tensor 'a'": handmade(
        {"a": entry(0, 1), "b": entry(2, 3)}, b"123"
    ),
    "overlap": handmade({"a": entry(0, 2), "b": entry(1, 3)}, b"123"),
    "duplicate name 'a'": handmade(b'{"a":%b,"a":%b}' % ((json.dumps(entry(0, 0)).encode(),) * 2)),
    "shape": handmade({"a": entry(0, 2, [3])}, b"12"),
    "too large": handmade({"a": entry(0, 0, [1 << 62, 0, 1 << 62])}),
    "whole numbers": handmade({"a": entry(0, 1, [True])}, b"1"),
    "truncated": handmade({"a": entry(0, 2)}, b"1"),
    "trailing": handmade({"a": entry(0, 2)}, b"123"),
    "must be text": handmade({"__metadata__": {"a": 1}}),
    "nested": handmade(b'{"a":' + b"[" * 100_000),
    "cannot hold": b"",
    "Git LFS": LFS,
}


@pytest.mark.parametrize("cause", BAD)
async def test_a_bad_file_is_refused_with_its_cause(cause):
    async with open_paths({"m.safetensors": BAD[cause]}) as paths:
        with pytest.raises(Damaged, match=f"m.safetensors: .*{cause}"):
            await paths.node("m.safetensors@")


async def test_other_files_are_not_taken_for_checkpoints():
    objects = {
        "a": b"",
        "b": bytes(99),
        "c": b"12345678{}",
        "d": handmade(b"\1\7zz"),
        "e.index": b"x",
        "f": handmade(b'{"\1\2 binary'),
    }
    async with open_paths(objects) as paths:
        for name in [*objects, "e"]:
            with pytest.raises(NotFound):
                await paths.node(name + "@")


def sharded(**moved):
    files = {f"m-0000{n}-of-00002.safetensors": list(MODEL)[n - 1 :: 2] for n in (1, 2)}
    weights = {name: file for file, names in files.items() for name in names} | moved
    objects = {f"d/{f}": safetensors.numpy.save({n: MODEL[n] for n in files[f]}) for f in files}
    return objects | {"d/m.safetensors.index.json": json.dumps({"weight_map": weights}).encode()}


async def test_shards_are_entered_by_their_index_or_their_folder():
    bare = {"bare" + key[1:]: data for key, data in sharded().items() if "index" not in key}
    async with open_paths(sharded() | bare) as paths:
        for way in ("d/m.safetensors.index.json@", "d@", "bare@"):
            assert_same(safetensors.numpy.load(await paths.read(f"{way}/data.safetensors")), MODEL)


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        (sharded(x="gone.safetensors"), "'gone.safetensors' is missing"),
        (sharded(x="../secret"), "outside"),
        (sharded(x="/secret"), "outside"),
        (sharded(x="m.safetensors.index.json"), "header length"),
        (sharded(x=None), "weight_map"),
        (sharded() | {"d/m-00002-of-00002.safetensors": LFS}, "00002.safetensors: .*Git LFS"),
    ],
    ids=range(6),
)
async def test_a_bad_index_is_refused(objects, cause):
    async with open_paths(objects | {"secret": safetensors.numpy.save({"x": np.ones(1)})}) as paths:
        with pytest.raises(Damaged, match=cause):
            await paths.node("d@")


async def test_a_name_that_no_shard_holds_hides_no_other():
    first, second = (f"m-0000{n}-of-00002.safetensors" for n in (1, 2))
    async with open_paths(sharded(x=first, **{next(iter(MODEL)): second})) as paths:
        assert (await paths.info("d@"))["unreadable"].keys() == {"x"}
        assert_same(safetensors.numpy.load(await paths.read("d@/data.safetensors")), MODEL)
        with pytest.raises(Damaged, match="'x' is missing from its shard"):
            await paths.node("d@/x")
        assert len((await audit(paths, "d@")).faults) == 1


async def test_a_single_file_wins_over_the_shards_of_an_earlier_save():
    objects = sharded() | {"d/model.safetensors": safetensors.numpy.save({"new": np.ones(1)})}
    objects["d/model.safetensors.index.json"] = objects.pop("d/m.safetensors.index.json")
    async with open_paths(objects) as paths:
        assert (await paths.info("d@"))["tensors"].keys() == {"new"}


@pytest.mark.parametrize("verb", ["select", "omit"])
async def test_every_prefix_must_match(verb):
    async with open_paths(sharded()) as paths:
        with pytest.raises(BadRequest, match="starts with 'nosuch'"):
            await paths.node(f"d@/{verb}={next(iter(MODEL))[0]},nosuch")


async def test_shards_numbered_from_zero_to_the_count_are_all_read():
    objects = {
        f"d/m-0000{n}-of-00002.safetensors": handmade({f"w{n}": entry(0, 1)}, b"1")
        for n in range(3)
    }
    async with open_paths(objects) as paths:
        assert list((await paths.info("d@"))["tensors"]) == ["w0", "w1", "w2"]


async def test_a_tensor_called_weight_map_does_not_make_an_index():
    header = json.dumps({"weight_map": entry(0, 1)}).encode().ljust(ord("{"))
    async with open_paths({"m": handmade(header, b"1")}) as paths:
        assert await paths.read("m@/weight_map/data.raw") == b"1"
