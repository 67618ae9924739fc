"""Arrays written by zarr-python and TensorStore, read through a mount."""

import os
import sys

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

from tests.support.mounts import run
from tests.support.samples import (
    assert_holds,
    chunk_grid,
    info,
    ramp,
    tensorstore_objects,
    zarr_objects,
)

CUBE = ramp((7, 11, 13))
CHUNKS = (3, 4, 5)
LARGE = ramp((40, 500, 500))
V2 = {"zarr_format": 2}
BY_ZARR = {
    "v2": (CUBE, V2),
    "v2-raw": (CUBE, V2 | {"compressors": None}),
    "v2-fortran-big-endian": (CUBE.astype(">f8"), V2 | {"order": "F"}),
    "v2-nested": (CUBE, V2 | {"chunk_key_encoding": {"name": "v2", "separator": "/"}}),
    "v2-delta": (CUBE, V2 | {"filters": [numcodecs.Delta("<u2")]}),
    "v2-datetime": (CUBE.astype("M8[s]"), V2),
    "v2-text": (CUBE.astype("U5"), V2),
    "v2-structured": (CUBE.astype([("a", "<u2"), ("b", "<f4")]), V2),
    "v3": (CUBE, {}),
    "v3-bool": (CUBE % 3 == 0, {}),
    "v3-complex": (CUBE * np.complex64(1 + 2j), {}),
    "v3-blosc": (CUBE, {"compressors": BloscCodec(cname="lz4", shuffle="bitshuffle")}),
    "v3-gzip-crc32c": (CUBE, {"compressors": [GzipCodec(), Crc32cCodec()]}),
    "v3-big-endian": (CUBE, {"serializer": BytesCodec(endian="big")}),
    "v3-transposed": (CUBE, {"filters": [TransposeCodec(order=(1, 2, 0))]}),
    "v3-sharded": (CUBE, {"shards": (6, 8, 10)}),
}
SHARDING = {"chunk_shape": CHUNKS, "index_location": "start", "codecs": ["bytes", "zstd"]}
BY_TENSORSTORE = {
    "ts-v2": ("zarr", {"chunks": CHUNKS}),
    "ts-v2-fortran-bz2": ("zarr", {"chunks": CHUNKS, "order": "F", "compressor": {"id": "bz2"}}),
    "ts-v3": ("zarr3", chunk_grid(*CHUNKS)),
    "ts-v3-sharded": (
        "zarr3",
        chunk_grid(6, 8, 10)
        | {"codecs": [{"name": "sharding_indexed", "configuration": SHARDING}]},
    ),
}
BFLOAT = (CUBE / 7).astype(ml_dtypes.bfloat16)
ATTRIBUTES = {"note": "é", "nested": {"list": [1, 2.5, None]}}


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    put = module_gcs.put_all
    for name, (values, options) in BY_ZARR.items():
        put(zarr_objects(values, CHUNKS, **options), name)
    for name, (driver, metadata) in BY_TENSORSTORE.items():
        put(tensorstore_objects(CUBE, driver, metadata), name)
    put(tensorstore_objects(BFLOAT, "zarr3", chunk_grid(*CHUNKS)), "bfloat16")
    sparse = BY_TENSORSTORE["ts-v3-sharded"][1] | {"data_type": "uint16", "fill_value": 9}
    put(tensorstore_objects(CUBE[:2, :2], "zarr3", sparse, np.s_[:2, :2], CUBE.shape), "sparse")
    put(zarr_objects(np.array(2.5), ()), "scalar")
    put(zarr_objects(np.zeros((3, 0), "int32"), (1, 1)), "empty")
    put(zarr_objects(CUBE, CHUNKS, attributes=ATTRIBUTES, dimension_names=list("zyx")), "described")
    put(zarr_objects(LARGE, (16, 128, 128)), "large")
    return module_mount(module_gcs)


@pytest.mark.parametrize("name", BY_ZARR)
def test_written_by_zarr_python(mnt, name):
    values = BY_ZARR[name][0]
    assert_holds(mnt / f"{name}@/slice=2:5,3,4:", values[2:5, 3, 4:])
    assert_holds(mnt / f"{name}@", values)


@pytest.mark.parametrize("name", BY_TENSORSTORE)
def test_written_by_tensorstore(mnt, name):
    assert_holds(mnt / f"{name}@", CUBE)


def test_absent_shards_and_chunks_are_the_fill_value(mnt):
    expected = np.full_like(CUBE, 9)
    expected[:2, :2] = CUBE[:2, :2]
    assert_holds(mnt / "sparse@", expected)


def test_arrays_with_no_axes_or_no_elements(mnt):
    assert_holds(mnt / "scalar@", np.array(2.5))
    assert_holds(mnt / "empty@", np.zeros((3, 0), "int32"))


def test_a_type_that_npy_lacks_is_widened_there_only(mnt):
    inside = mnt / "bfloat16@"
    assert (inside / "data.raw").read_bytes() == BFLOAT.tobytes()
    np.testing.assert_array_equal(np.load(inside / "data.npy"), BFLOAT.astype("f4"), strict=True)
    assert info(inside)["dtype"] == "bfloat16"
    assert np.dtype(info(inside)["npy_dtype"]) == np.float32


def test_info(mnt):
    found = info(mnt / "described@")
    expected = {
        "kind": "array",
        "shape": [7, 11, 13],
        "dtype": "uint16",
        "origin": [0, 0, 0],
        "labels": ["z", "y", "x"],
        "chunks": list(CHUNKS),
        "attributes": ATTRIBUTES,
    }
    assert {key: found[key] for key in expected} == expected
    assert {"npy_dtype", "units", "scales"} <= set(found)
    assert "zarr" in found["format"]
    assert {"data.raw", "data.npy"} <= set(found["files"])
    assert all(verb in str(found["views"]) for verb in ("slice", "cast", "downsample"))


@pytest.mark.parametrize("name", ["data.raw", "data.npy", "info.json"])
def test_every_file_has_its_exact_size(mnt, name):
    found = (mnt / "v3@" / name).stat()
    assert found.st_size == len((mnt / "v3@" / name).read_bytes())
    assert found.st_blocks * 512 >= found.st_size


def test_a_large_array_at_any_offset_and_whole(mnt):
    data = LARGE.tobytes()
    with open(mnt / "large@/data.raw", "rb", buffering=0) as file:
        for offset in len(data) - 3, 7_999_999, 1, len(data):
            assert os.pread(file.fileno(), 100_001, offset) == data[offset : offset + 100_001]
    assert np.array_equal(np.fromfile(mnt / "large@/data.raw", "uint16"), LARGE.ravel())
    assert np.array_equal(np.load(mnt / "large@/data.npy"), LARGE)


def test_an_array_can_be_mapped(mnt):
    script = "import numpy, sys; print(numpy.load(sys.argv[1], mmap_mode='r')[::13, 7, 9].tolist())"
    result = run(sys.executable, "-c", script, mnt / "large@/cast=int32/data.npy")
    assert result.stdout.strip() == str(LARGE[::13, 7, 9].tolist())


@pytest.mark.parametrize("name", ["v2", "v3-sharded"])
def test_zarr_python_reads_the_stored_objects_as_on_a_copy(mnt, name):
    np.testing.assert_array_equal(zarr.open_array(mnt / name, mode="r")[...], CUBE)
