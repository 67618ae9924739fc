"""Arrays as netcdf-c, GDAL and old or new versions of zarr-python write them."""

import io
import itertools
import json
import subprocess
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
import zarr.codecs.numcodecs as wrapped

import arrayfs
from arrayfs.core.base.errors import BadRequest, CannotList, Damaged, ReadOnly
from tests.core.formats.test_zarr import assert_reads
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.mounts import ARRAYFS
from tests.support.samples import ramp, with_metadata, zarr_group_objects, zarr_objects

pytestmark = pytest.mark.filterwarnings(
    "ignore:::zarr", "ignore::UserWarning", "ignore::FutureWarning"
)

VALUES = ramp((9, 8), "int32")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
WORDS = np.array([f'ö"{n}' * (n % 4) for n in range(35)], np.dtypes.StringDType()).reshape(5, 7)


class Unlistable(MemoryBackend):
    def list(self, *arguments, **options):
        raise CannotList("no listing")


def store(folder, objects):
    for key, data in objects.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
    return folder


def with_zarray(objects, **changes):
    """A member that is changed to `...` is removed."""
    document = json.loads(objects[".zarray"]) | changes
    kept = {key: value for key, value in document.items() if value is not ...}
    return objects | {".zarray": json.dumps(kept).encode()}


def nested(**changes):
    keys = {"name": "v2", "separator": "/"}
    objects = zarr_objects(VALUES, (4, 4), zarr_format=2, chunk_key_encoding=keys)
    return with_zarray(objects, **({"dimension_separator": ...} | changes))


async def assert_refused(objects, cause, file="data.raw"):
    async with open_paths(objects) as paths:
        with pytest.raises(Damaged, match=cause):
            await paths.read(f"@/{file}")


async def test_nested_chunks_are_read_whatever_the_metadata_says():
    await assert_reads(nested(), VALUES)
    await assert_reads(nested(dimension_separator="."), VALUES)
    await assert_reads(Unlistable(nested()), VALUES)
    sparse, expected = nested(), VALUES.copy()
    del sparse["0/0"]
    expected[:4, :4] = 0
    await assert_reads(Unlistable(sparse), expected)


@pytest.mark.parametrize("shards", [None, (8, 4)])
@pytest.mark.parametrize(("name", "separator"), [("default", "."), ("v2", "."), ("v2", "/")])
async def test_v3_chunks_under_another_key_encoding(name, separator, shards):
    keys = {"name": name, "separator": separator}
    objects = zarr_objects(VALUES, (4, 4), shards=shards, chunk_key_encoding=keys)
    await assert_reads(with_metadata(objects, chunk_key_encoding={"name": "default"}), VALUES)


def test_new_chunks_are_named_as_the_stored_ones(tmp_path):
    objects = nested()
    del objects["2/1"]
    array = arrayfs.open(store(tmp_path, objects))
    array[3:] = 5
    assert (tmp_path / "2/1").exists()
    assert not list(tmp_path.glob("[0-9].*"))
    store(tmp_path, {".zarray": nested(dimension_separator="/")[".zarray"]})
    assert zarr.open_array(tmp_path)[...].tolist() == [*VALUES[:3].tolist(), *[[5] * 8] * 6]


def test_mixed_names_are_read_but_not_written(tmp_path):
    zarr.open_array(store(tmp_path, nested()))[:4, :4] = 5
    expected = VALUES.copy()
    expected[:4, :4] = 5
    array = arrayfs.open(tmp_path)
    assert np.array_equal(array.read(), expected)
    with pytest.raises(ReadOnly, match="several ways"):
        array[0] = 1


@pytest.mark.parametrize("width", [0, "0", "8"])
async def test_netcdf_shuffles_by_the_size_of_the_type(width):
    values = VALUES / 7
    objects = zarr_objects(values, (4, 4), zarr_format=2, filters=[numcodecs.Shuffle(8)])
    objects = with_zarray(objects, filters=[{"id": "shuffle", "elementsize": width}])
    if width != "8":
        await assert_refused(objects, "elementsize")
    document = dict.fromkeys(["zarr_format", "shape", "dtype"]) | json.loads(objects[".zarray"])
    await assert_reads(objects | {".zarray": json.dumps(document).encode()}, values)


@pytest.mark.parametrize(
    "options",
    [
        {
            "filters": [wrapped.FixedScaleOffset(offset=0, scale=2, dtype="f4", astype=">i2")],
            "serializer": zarr.codecs.BytesCodec(endian="big"),
        },
        {"serializer": wrapped.PCodec(level=3)},
        {"serializer": wrapped.PCodec(), "shards": (8, 8)},
        {"zarr_format": 2, "compressors": {"id": "pcodec"}},
        {
            "zarr_format": 2,
            "filters": [numcodecs.FixedScaleOffset(0, 2, "<f4", "<i2")],
            "compressors": {"id": "pcodec"},
        },
    ],
)
def test_codecs_agree_with_zarr_python_both_ways(tmp_path, options):
    values = (VALUES / 2).astype("float32")
    array = arrayfs.open(store(tmp_path, zarr_objects(values, (4, 4), **options)))
    assert np.array_equal(array.read(), values)
    array[2:7] = values[2:7] = 1.5
    assert np.array_equal(zarr.open_array(tmp_path)[...], values)


async def test_pcodec_of_the_wrong_size_is_damage():
    objects = zarr_objects(VALUES, (4, 4), serializer=wrapped.PCodec(), compressors=None)
    for count in 15, 17, 100_000:
        chunk = wrapped.PCodec()._codec.encode(np.arange(count, dtype="int32"))
        await assert_refused(objects | {"c/0/0": chunk}, "wrong size")
    await assert_refused(objects | {"c/0/0": objects["c/0/0"][:-5]}, "pcodec")


async def test_gdal_leaves_out_the_bytes_codec():
    gzip = {"name": "gzip", "configuration": {"level": 1}}
    objects = zarr_objects(VALUES, (4, 4), compressors=[gzip])
    await assert_reads(with_metadata(objects, codecs=[gzip]), VALUES)
    await assert_reads(
        with_metadata(zarr_objects(VALUES, (4, 4), compressors=None), codecs=[]), VALUES
    )


@pytest.mark.parametrize("shards", [None, (8, 8)])
async def test_a_null_fill_of_floats_fails_only_where_it_is_needed(shards):
    values = VALUES / 2
    await assert_reads(
        with_metadata(zarr_objects(values, (4, 4), shards=shards), fill_value=None), values
    )
    values[:4, :4] = 0
    objects = with_metadata(zarr_objects(values, (4, 4), shards=shards), fill_value=None)
    await assert_refused(objects, "fill_value")


async def test_a_fill_value_in_a_list():
    objects = zarr_objects(np.array([1, 2, 0, 0]), (2,), zarr_format=2)
    await assert_reads(with_zarray(objects, fill_value=[-9]), np.array([1, 2, -9, -9]))
    await assert_refused(with_zarray(objects, fill_value=[1, 2]), "fill_value")


def rectilinear(chunk_shapes, sizes, **options):
    """Each chunk is the one chunk of an array by zarr-python."""
    objects, padded = {}, np.pad(VALUES, (0, 8))
    for cell in itertools.product(*(range(len(axis)) for axis in sizes)):
        box = [slice(sum(n[:i]), sum(n[: i + 1])) for n, i in zip(sizes, cell, strict=True)]
        part = padded[tuple(box)]
        whole = {"shards" if "chunks" in options else "chunks": part.shape}
        single = zarr_objects(part, **whole, **options)
        objects |= {f"c/{cell[0]}/{cell[1]}": single["c/0/0"], "zarr.json": single["zarr.json"]}
    grid = {"kind": "inline", "chunk_shapes": chunk_shapes}
    return with_metadata(
        objects, shape=VALUES.shape, chunk_grid={"name": "rectilinear", "configuration": grid}
    )


@pytest.mark.parametrize("options", [{}, {"compressors": None}, {"chunks": (2, 1)}])
async def test_rectilinear_chunks(options):
    objects = rectilinear([[[2, 2], 6], 3], [[2, 2, 6], [3, 3, 3]], **options)
    expected = VALUES.copy()
    del objects["c/2/1"]
    expected[4:, 3:6] = 0
    for seed in range(8):
        await assert_reads(objects, expected, seed)


async def test_a_rectilinear_grid_must_cover_the_array():
    await assert_refused(rectilinear([[2, 3], 8], [[2, 3], [8]]), "covers 5")


def test_rectilinear_chunks_are_read_but_not_written(tmp_path):
    source = store(tmp_path / "a", rectilinear([[2, 7], [5, 3]], [[2, 7], [5, 3]]))
    assert np.array_equal(arrayfs.open(source).read(), VALUES)
    with pytest.raises(ReadOnly, match="unequal"):
        arrayfs.open(source)[0] = 1


@pytest.mark.parametrize("shards", [None, (8, 8)])
def test_scale_offset_and_cast_value(tmp_path, shards):
    stored = VALUES.astype("uint16")
    stored[:4, :4] = 0
    objects = zarr_objects(stored, (4, 4), shards=shards)
    nan = {"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}
    codecs = [
        {"name": "scale_offset", "configuration": {"offset": -3, "scale": 4}},
        {"name": "cast_value", "configuration": {"data_type": "uint16", "scalar_map": nan}},
        *json.loads(objects["zarr.json"])["codecs"],
    ]
    changed = with_metadata(objects, data_type="float32", fill_value="NaN", codecs=codecs)
    array = arrayfs.open(store(tmp_path, changed))
    np.testing.assert_array_equal(array.read(), np.where(stored, stored / 4 - 3, np.nan))
    with pytest.raises(BadRequest, match="cannot store"):
        array[5, 5] = 1e6
    array[0, 0], stored[0, 0] = 1.3, 17
    store(tmp_path, {"zarr.json": objects["zarr.json"]})
    assert np.array_equal(zarr.open_array(tmp_path)[...], stored)


async def test_scale_offset_of_integers_is_exact():
    def scaled(stored):
        codecs = [{"name": "scale_offset", "configuration": {"offset": 5, "scale": 3}}, BYTES]
        return with_metadata(zarr_objects(stored, (4, 4), compressors=None), codecs=codecs)

    await assert_reads(scaled(VALUES * 3), VALUES + 5)
    await assert_refused(scaled(VALUES), "no multiple")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
async def test_a_zipped_store_is_entered_as_zarr(version, method):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for key, value in zarr_group_objects({"g/a": VALUES}, zarr_format=version).items():
            archive.writestr(key, value)
    async with open_paths({"s.zip": data.getvalue()}) as paths:
        for path in "g/a", "@/g/a", "g/a@":
            assert await paths.read(f"s.zip@/{path}/data.raw") == VALUES.tobytes()


@pytest.mark.parametrize(
    "options", [{}, {"shards": (4, 6)}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}]
)
async def test_strings_of_variable_length(options):
    words = WORDS.copy()
    words[:2, :3] = "none"
    async with open_paths(zarr_objects(words, (2, 3), fill_value="none", **options)) as paths:
        for view, expected in {
            "": words,
            "slice=::-2,1:/": words[::-2, 1:],
            "take=0,4,0,1/transpose=1,0/": words[[4, 0, 1]].T,
            "slice=3,2/": np.array(words[3, 2]),
            "cast=U16/": words,
        }.items():
            assert json.loads(await paths.read(f"@/{view}data.json")) == expected.tolist()
        assert (await paths.info("@"))["dtype"] == "string"
        assert not {"data.raw", "data.npy"} & set(await paths.list("@"))
        with pytest.raises(BadRequest, match=r"data\.json"):
            await paths.read("@/data.raw")


@pytest.mark.parametrize(
    ("dtype", "values", "kind"),
    [(str, ["a", "öst"], "U"), (zarr.dtype.VariableLengthBytes(), [b"a", b"\xff\0b"], "S")],
)
def test_a_cast_does_not_cut_strings_of_variable_length(tmp_path, dtype, values, kind):
    zarr.create_array(tmp_path, shape=(2,), dtype=dtype)[:] = np.array(values, object)
    array = arrayfs.open(tmp_path)
    assert array.cast(f"{kind}3").read().tolist() == values
    assert array.cast(f"{kind}2")[0].item() == values[0]
    with pytest.raises(BadRequest, match=f"cast={kind}2 would cut a string of length 3"):
        array.cast(f"{kind}2").read()


async def test_many_strings_and_damaged_ones():
    words = np.arange(40_000).astype(np.dtypes.StringDType()).reshape(-1, 8)
    objects = zarr_objects(words, (3000, 8), compressors=None)
    async with open_paths(objects) as paths:
        assert json.loads(await paths.read("@/data.json")) == words.tolist()
    chunk = objects["c/0/0"]
    for damaged in chunk[:-3], chunk[:9], b"\xff" * 4 + chunk[4:], chunk[:-1] + b"\xff":
        await assert_refused(objects | {"c/0/0": damaged}, "strings", "data.json")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array(1.5), 1.5),
        (ramp((3, 70, 50)), ramp((3, 70, 50)).tolist()),
        (np.zeros((2, 0, 3)), [[], []]),
        (np.array([np.nan, -np.inf], "float16"), ["NaN", "-Infinity"]),
        (np.array([True, False]), [True, False]),
        (np.array([1 + 2j]), [[1, 2]]),
        (np.array(["2020-02-01", "NaT"], "M8[D]"), ["2020-02-01", None]),
        (np.array([3, "NaT"], "m8[s]"), [3, None]),
        (np.array([(b"a", [1, 2])], [("s", "S2"), ("v", "i2", 2)]), [{"s": "a", "v": [1, 2]}]),
    ],
)
async def test_data_json(values, expected):
    data = io.BytesIO()
    np.save(data, values)
    async with open_paths({"a.npy": data.getvalue()}) as paths:
        assert json.loads(await paths.read("a.npy@/data.json")) == expected
        assert "data.json" not in await paths.list("a.npy@")


@pytest.mark.parametrize("version", [2, 3])
def test_bytes_of_variable_length(tmp_path, version):
    dtype = zarr.dtype.VariableLengthBytes()
    stored = zarr.create_array(
        tmp_path, shape=(3,), chunks=(2,), dtype=dtype, fill_value=b"\xfe", zarr_format=version
    )
    stored[:2] = np.array([b"\xff\0", b""], object)
    assert arrayfs.open(tmp_path).read().tolist() == [b"\xff\0", b"", b"\xfe"]


def test_a_copy_of_strings_says_what_to_do(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(2,), dtype=str)[:] = ["a", "bb"]
    for view, advises in ("", True), ("cast=U64", False):
        command = [ARRAYFS, "copy", f"{tmp_path}/a@/{view}", tmp_path / "b"]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert bool(run.returncode) == ("Add /cast=U64" in run.stderr) == advises
    assert zarr.open_array(tmp_path / "b")[:].tolist() == ["a", "bb"]
