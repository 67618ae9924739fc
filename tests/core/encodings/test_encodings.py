"""Each encoding, read back by a library that knows nothing of arrayfs."""

import csv
import io
import json
import re
import zlib
from contextlib import asynccontextmanager, closing

import ml_dtypes
import nrrd
import numpy as np
import pandas as pd
import pytest
import tensorstore as ts
import tifffile
import xarray
import zarr
from PIL import Image

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Changed, NotFound, TooLarge
from arrayfs.core.encodings import png, table, tiff
from arrayfs.core.model.array import Axis
from arrayfs.core.model.computed import Computed
from arrayfs.core.namespace.nodes import Directory
from arrayfs.core.numeric.regions import Grid
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend
from tests.support.samples import ramp, zarr_objects
from tests.support.view_model import NUMBERS, plain, random_values

assert_equal = np.testing.assert_array_equal
REAL = [name for name in NUMBERS if "complex" not in name]


@asynccontextmanager
async def folder_of(values, labels=None, spacings=None, unit="", origin=0):
    """The inside of an array with any axes."""
    async with open_paths({}) as paths:
        axes = [
            Axis(size, Grid(min(64, size // 2 + 1)), origin, label, spacing, unit * bool(spacing))
            for size, label, spacing in zip(
                values.shape,
                labels or [""] * values.ndim,
                spacings or [None] * values.ndim,
                strict=True,
            )
        ]
        paths.enter(Computed(paths.bucket.engine, "it", axes, values.dtype, values.__getitem__))
        yield paths


async def encoded(values, path, **axes):
    async with folder_of(values, **axes) as paths:
        data = await paths.read(path, step=1000)
        assert (await paths.node(path)).size == len(data)
        return io.BytesIO(data)


def sample(shape, dtype):
    return random_values(np.random.default_rng(0), shape, np.dtype(dtype))


def read_nrrd(file):
    header = nrrd.read_header(file)
    return nrrd.read_data(header, file, index_order="C"), header


async def copy_tree(paths, path, prefix=""):
    found = {}
    for name in await paths.list(path):
        if isinstance(await paths.node(f"{path}/{name}"), Directory):
            found |= await copy_tree(paths, f"{path}/{name}", f"{prefix}{name}/")
        else:
            found[prefix + name] = await paths.read(f"{path}/{name}")
    return found


def open_zarr(objects):
    buffer = zarr.core.buffer.cpu.Buffer
    return zarr.open_array(
        {key: buffer.from_bytes(data) for key, data in objects.items()}, mode="r"
    )


@pytest.mark.parametrize("big", [False, True])
@pytest.mark.parametrize("dtype", NUMBERS)
async def test_tiff_holds_every_number(dtype, big, monkeypatch):
    if big:
        monkeypatch.setattr(tiff, "_CLASSIC_BYTES", 0)
    for shape in (9, 5, 7), (5, 7), (2, 5, 7, 3), (5, 7, 4):
        values = sample(shape, dtype)
        with tifffile.TiffFile(await encoded(values, "data.tif")) as file:
            assert file.is_bigtiff == big
            expected = values.view("u1") if dtype == "bool" else plain(values)
            assert_equal(file.asarray(), expected, strict=True)
            assert_equal(np.squeeze([page.asarray() for page in file.pages]), expected)


async def test_pillow_reads_a_tiff_stack():
    values = ramp((3, 5, 7))
    with Image.open(await encoded(values, "data.tif")) as image:
        image.seek(2)
        assert image.n_frames == 3
        assert_equal(image, values[2])


async def test_tiff_has_the_voxel_size_as_imagej_reads_it():
    axes = {"labels": "xyz", "spacings": [0.25, 8, 40], "unit": "µm"}
    with tifffile.TiffFile(await encoded(ramp((7, 5, 2)), "data.tif", **axes)) as file:
        assert file.pages[0].resolution == (4, 0.125)
        assert (file.imagej_metadata["unit"], file.imagej_metadata["spacing"]) == ("um", 40)


async def test_a_huge_tiff_is_lazy_and_its_last_page_is_in_place():
    values = np.broadcast_to(ramp((100_000, 1, 1)), (100_000, 1000, 2000))
    async with folder_of(values) as paths:
        file = (await paths.node("data.tif")).file()
        table = file.size - values.nbytes
        with tifffile.TiffFile(io.BytesIO(await file.read(0, table))) as head:
            last = head.pages[99_999]
            assert head.is_bigtiff and last.dataoffsets[0] + last.databytecounts[0] == file.size
        assert bytes(await file.read(last.dataoffsets[0], 4)) == values[-1, 0, :2].tobytes()


@pytest.mark.parametrize(
    "shape, labels, order",
    [
        ((7, 5), "xy", (1, 0)),
        ((7, 5, 1, 1), ["x", "y", "z", "channel"], (1, 0, 2, 3)),
        ((7, 5, 1, 3), ["x", "y", "z", "channel"], (1, 0, 2, 3)),
        ((7, 1, 5), "xyz", (2, 1, 0)),
        ((1, 7, 5), "xyz", (0, 1, 2)),
        ((3, 5, 7), "CYX", (1, 2, 0)),
        ((1, 5, 1, 7), None, (0, 1, 2, 3)),
        ((5, 3), None, (0, 1)),
        ((5, 7, 4), None, (0, 1, 2)),
    ],
)
async def test_pictures_put_x_across_and_y_down(shape, labels, order):
    values = ramp(shape, "uint8")
    expected = values.transpose(order).squeeze()
    for name in "data.png", "data.tif":
        with Image.open(await encoded(values, name, labels=labels)) as image:
            assert_equal(np.asarray(image), expected, strict=True)


async def test_a_picture_of_one_row_keeps_its_labelled_colours():
    values = ramp((7, 1, 3), "uint8")
    with Image.open(await encoded(values, "data.png", labels="xyc")) as image:
        assert_equal(np.asarray(image), values.transpose(1, 0, 2), strict=True)


async def test_an_axis_labelled_z_is_never_the_colour():
    values = ramp((7, 5, 3))
    assert_equal(tifffile.imread(await encoded(values, "data.tif", labels="xyz")), values.T)


@pytest.mark.parametrize("band", [1, 100, 1 << 20])
@pytest.mark.parametrize(
    "shape, dtype",
    [
        *[((20, 13), dtype) for dtype in ("bool", "uint4", "uint8", "uint16")],
        *[(shape, "uint8") for shape in ((20, 13, 3), (20, 13, 4), (9,), ())],
    ],
)
async def test_png(shape, dtype, band, monkeypatch):
    monkeypatch.setattr(png, "_BAND_BYTES", band)
    values = sample(shape, dtype)
    file = await encoded(values, "data.png")
    with Image.open(file) as image:
        image.verify()
    with Image.open(file) as image:
        assert_equal(np.asarray(image), np.atleast_2d(plain(values)), strict=True)


async def test_png_of_16_bit_colour(monkeypatch):
    monkeypatch.setattr(png, "_BAND_BYTES", 100)
    values = sample((20, 13, 3), "uint16")
    file = await encoded(values, "data.png")
    with Image.open(file) as image:
        assert_equal(image, values >> 8)  # All that Pillow keeps.
    data, stream = file.getvalue()[8:], b""
    while data:
        size = int.from_bytes(data[:4])
        stream += data[8 : 8 + size] if data[4:8] == b"IDAT" else b""
        data = data[12 + size :]
    lines = np.frombuffer(zlib.decompress(stream), "u1").reshape(20, -1)[:, 1:]
    assert_equal(lines.reshape(20, 13, 6).cumsum(1, "u1").view(">u2"), values)


@pytest.mark.parametrize("dtype", REAL)
async def test_nrrd_holds_every_real_number(dtype):
    for shape in (), (5,), (2, 3, 4, 5):
        values = sample(shape, dtype)
        found, _ = read_nrrd(await encoded(values, "data.nrrd"))
        assert_equal(found, np.atleast_1d(plain(values)))


async def test_nrrd_has_the_voxel_size_of_the_view():
    axes = {"labels": ["t", 'y"\nencoding: gzip', "x"], "spacings": [None, 8, 0.5], "unit": "μm"}
    path = "downsample=1,2,2/data.nrrd"
    found, header = read_nrrd(await encoded(ramp((2, 4, 6)), path, origin=10, **axes))
    assert found.shape == (2, 2, 3)
    assert_equal(header["spacings"], [1, 16, np.nan])
    assert_equal(header["axis mins"], [5, 80, 10])
    assert header["units"] == ["um", "um", ""]
    assert header["labels"] == ["x", "y__encoding_ gzip", "t"]


@pytest.mark.parametrize("dtype", NUMBERS)
async def test_csv_gives_every_number_back(dtype, monkeypatch):
    monkeypatch.setattr(table, "BAND_VALUES", 11)
    for shape in (), (6,), (1, 30), (6, 5), (1, 6, 1, 5):
        values = plain(sample(shape, dtype))
        file = await encoded(sample(shape, dtype), "data.csv")
        expected = values.reshape(6 if 6 in shape else 1, -1)
        if values.dtype.kind == "c":
            found = np.loadtxt(file, complex, delimiter=",", ndmin=2)
        else:
            wide = {"f": "f8", "u": "u8"}.get(values.dtype.kind, "i8")
            found = pd.read_csv(file, header=None, dtype=wide)
        assert_equal(np.asarray(found).astype(values.dtype), expected)


async def test_csv_of_records_has_a_header_and_keeps_text_as_text():
    texts = ['a,"b"', "two\nlines", "", "é", "-5", "=1+1", "@x"]
    values = np.zeros(7, [("=name", "U9"), ("day", "M8[D]"), ("id", "S2"), ("size", "f4")])
    values["=name"], values["day"], values["id"], values["size"] = texts, "2024-02-29", b"\xff", 0.1
    rows = list(csv.reader(io.TextIOWrapper(await encoded(values, "data.csv"), "utf-8")))
    assert rows[0] == ["'=name", "day", "id", "size"]
    assert rows[1:] == [[t, "2024-02-29", "\\xff", "0.1"] for t in [*texts[:5], "'=1+1", "'@x"]]


async def test_an_empty_array_is_an_empty_csv():
    assert (await encoded(ramp((3, 4)), "slice=0:0/data.csv")).getvalue() == b""


@pytest.mark.parametrize("name", ["data.png", "data.csv"])
async def test_bands_that_left_the_cache_are_made_again_and_never_differ(name):
    values = np.random.default_rng(0).integers(0, 256, (300, 300), "uint8")
    backend = MemoryBackend(zarr_objects(values, (300, 300)))
    async with open_paths(backend, memory=10_000) as paths:
        file = (await paths.node(f"@/{name}")).file()
        data = io.BytesIO(await file.read(0, file.size))
        found = Image.open(data) if name == "data.png" else pd.read_csv(data, header=None)
        assert_equal(found, values)
        backend.put("c/0/0", zarr_objects(values[::-1], (300, 300))["c/0/0"])
        with pytest.raises(Changed), closing(await file.open()):
            await file.read(0, 100)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", [*NUMBERS, "M8[s]", "m8[5ms]", "S3", "U2", "u1,f4"])
async def test_zarr_holds_every_type(dtype):
    values = sample((5, 7), dtype)
    async with folder_of(values) as paths:
        found = open_zarr(await copy_tree(paths, "data.zarr"))
    assert_equal(found[...], plain(values), strict=True)


@pytest.mark.parametrize(
    "view, index", [("", ...), ("slice=3:,::-1", np.s_[3:, ::-1]), ("slice=1,2", (1, 2))]
)
async def test_zarr_chunks_are_padded_at_the_edge(view, index):
    values = ramp((700, 301), "int64")
    async with folder_of(values, labels=["y", ""]) as paths:
        objects = await copy_tree(paths, f"{view}/data.zarr")
    found = open_zarr(objects)
    assert_equal(found[...], values[index])
    assert len(objects) == 1 + found.nchunks and (found.nchunks > 4 or not found.ndim)
    assert found.metadata.dimension_names in [("y", "dim_1"), None]


async def test_zarr_has_only_the_chunks_of_its_grid():
    async with folder_of(ramp((5, 7))) as paths:
        for name in "c/1/0", "c/0/00", "c/-1", "c/0/0/0", ".zarray":
            with pytest.raises(NotFound):
                await paths.node(f"data.zarr/{name}")
        assert open_zarr(await copy_tree(paths, "slice=0:0/data.zarr"))[...].shape == (0, 7)


async def test_zarr_keeps_attributes_except_those_of_the_storage():
    attributes = {"units": "K", "multiscales": [], "_FillValue": -1}
    async with open_paths(zarr_objects(ramp((4,), "i2"), (2,), attributes=attributes)) as paths:
        for view, kept in [
            ("", {"units": "K", "_FillValue": -1}),
            ("cast=uint8", {"units": "K"}),
            ("window=0,4", {}),
        ]:
            assert (
                json.loads(await paths.read(f"@/{view}/data.zarr/zarr.json"))["attributes"] == kept
            )


@pytest.mark.parametrize(
    "view, units", [("downsample=2,1,1/transpose=", [4, 8, 80]), ("slice=0,::2", [16, 4])]
)
async def test_zarr_has_the_voxel_size_of_the_view(view, units):
    attributes = {"dimension_units": ["40 nm", "8 nm", "4 nm"]}
    async with open_paths(zarr_objects(ramp((4, 6, 8)), (2, 2, 2), attributes=attributes)) as paths:
        objects = await copy_tree(paths, f"@/{view}/data.zarr")
    store = ts.KvStore.open("memory://").result()
    store["zarr.json"] = bytes(objects["zarr.json"])
    found = ts.open({"driver": "zarr3"}, kvstore=store).result()
    assert found.dimension_units == tuple(ts.Unit(size, "nm") for size in units)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("stored", ["int16", "float32"])
async def test_xarray_masks_in_a_view_what_it_masks_in_the_source(tmp_path, version, stored):
    values, source = np.array([1.5, np.nan, 3]), tmp_path / "source"
    encoding = {"t": {"dtype": stored, "scale_factor": 0.5, "_FillValue": -99}}
    xarray.Dataset({"t": ("x", values)}).to_zarr(
        source, zarr_format=version, encoding=encoding, consolidated=False
    )
    files = (file for file in source.rglob("*") if file.is_file())
    objects = {str(file.relative_to(source)): file.read_bytes() for file in files}
    objects["twice.view.json"] = b'{"concatenate": ["t@/slice=:1", "t@/slice=1:"]}'
    async with open_paths(objects) as paths:
        for view in "t@", "t@/cast=float64", "t@/cast=int32", "twice.view.json@":
            copy = tmp_path / view
            for name, data in (await copy_tree(paths, f"{view}/dataset.zarr")).items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(data)
            assert_equal(xarray.open_zarr(copy, chunks=None)["data"].values, values)


@pytest.mark.parametrize(
    "name, shape, dtype",
    [
        ("data.png", (5, 6, 7), "uint8"),
        ("data.png", (1, 5, 2, 6, 7, 3), "uint8"),
        *[("data.png", (5, 6), t) for t in ("int8", "uint32", ml_dtypes.bfloat16, "complex64")],
        ("data.png", (5, 6, 3), "bool"),
        ("data.tif", (2, 5, 6, 7), "uint8"),
        ("data.tif", (5, 6), "M8[s]"),
        ("data.nrrd", (5, 6), "complex64"),
        ("data.nrrd", (1,) * 18, "uint8"),
        ("data.csv", (2, 1, 5, 6), "uint8"),
        ("data.csv", (5, 6), "u1,f4"),
    ],
)
async def test_a_refusal_names_a_view_that_mends_it(name, shape, dtype):
    async with folder_of(np.zeros(shape, dtype)) as paths:
        with pytest.raises(BadRequest, match=f"^it: .*{name}") as refusal:
            await paths.node(name)
        view = re.search(r"\w+=\S+", str(refusal.value))[0].removesuffix(name)
        assert await paths.read(f"{view}/{name}")


@pytest.mark.parametrize("name", ["data.png", "data.tif", "data.nrrd"])
async def test_no_picture_is_empty(name):
    with pytest.raises(BadRequest, match="cannot be empty"):
        await encoded(ramp((3, 4)), f"slice=0:0/{name}")


@pytest.mark.parametrize(
    "name, shape",
    [
        ("data.png", (limits.ENCODED_BYTES // 1000 + 1, 1000)),
        ("data.png", (1 << 40, 5)),
        ("data.png", (2, limits.PNG_ROW_BYTES + 1)),
        ("data.csv", (limits.CSV_VALUES + 1,)),
    ],
)
async def test_too_much_to_encode_is_refused_at_once(name, shape):
    with pytest.raises(TooLarge, match="slice= or downsample="):
        await encoded(np.broadcast_to(np.uint8(1), shape), name)
