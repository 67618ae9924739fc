"""Views that heed what values mean, with xarray as the oracle."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr

import arrayfs
from arrayfs.core.base.errors import BadRequest, Damaged, ReadOnly
from arrayfs.core.views import downsample
from tests.support.mounts import ARRAYFS

pytestmark = pytest.mark.filterwarnings("ignore")
KELVINS = 280 + np.arange(48.0).reshape(2, 4, 6) % 17 * 0.75
KELVINS[:, :2, :3] = np.nan
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 285.0, "_FillValue": -32768}
ENCODINGS = [
    PACKED,
    {"dtype": "int16", "_FillValue": -1, "_Unsigned": "true", "scale_factor": 0.00875},
    {"dtype": "float32", "_FillValue": 1e20},
    {"dtype": "float32", "_FillValue": None, "missing_value": -999.0},
    {"dtype": "uint16", "_FillValue": 0},
    {"dtype": "float64"},
]


def climate(values=KELVINS, start="2020-01-01", lat=(10.1, 20.1, 30.1, 40.1), units="K"):
    times = np.datetime64(start, "ns") + np.arange(2) * np.timedelta64(1, "D")
    variable = ("time", "lat", "lon"), values, {"units": units}
    return xr.Dataset({"t": variable}, {"time": times, "lat": list(lat), "lon": np.arange(6.0)})


def store(path, dataset, encoding=PACKED, version=3):
    dataset.to_zarr(path, encoding={"t": dict(encoding)}, zarr_format=version, consolidated=False)
    return xr.open_zarr(path, chunks=None, consolidated=False)


def joined(folder, **document):
    (folder / "all.view.json").write_text(json.dumps(document))
    return arrayfs.open(f"{folder}/all.view.json@")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_gaps_are_decoded_skipped_and_written(tmp_path, monkeypatch, encoding, version):
    expected = store(tmp_path / "a.zarr", climate(), encoding, version).t.load()
    array = arrayfs.open(f"{tmp_path}/a.zarr@/t")
    np.testing.assert_array_equal(array.decode().read(), expected.values, strict=True)
    for whole_blocks in 1 << 20, 0:
        monkeypatch.setattr(downsample, "_WHOLE_BLOCKS_BYTES", whole_blocks)
        for method in "mean", "min", "max":
            wanted = getattr(expected.coarsen(lat=2, lon=2), method)()
            for base in array, array.decode(), array.cast("float64"):
                found = base.downsample(1, 2, 2, method=method).decode().read()
                np.testing.assert_allclose(found, wanted, atol=0.5)
    for method in "median", "mode":
        found = array.downsample(1, 2, 2, method=method).decode().read()
        np.testing.assert_array_equal(found[:, 0, 1], expected[:, :2, 3].min("lat"))
        assert np.isnan(found[:, 0, 0]).all()
    array.decode()[...] = expected.values[:, ::-1]
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a.zarr").t, expected[:, ::-1])


@pytest.mark.parametrize(
    "units, numbers",
    [
        ("days since 1970-1-1", [0.1, 18262.1, -3.7, np.nan]),
        ("hours since 1900-01-01 00:00:00.0", [1051896, 0]),
        ("seconds since 2000-01-01T12:00:00+02:00", [1, -86400]),
        ("nanoseconds since 2020-01-01", [2**60 + 1, -(2**63)]),
    ],
)
def test_times(tmp_path, units, numbers):
    array = zarr.create_array(tmp_path, data=np.array(numbers), attributes={"units": units})
    expected = xr.decode_cf(xr.Dataset({"t": ("n", array[:], {"units": units})})).t.values
    np.testing.assert_array_equal(arrayfs.open(tmp_path).decode().read(), expected, strict=True)
    arrayfs.open(tmp_path).decode().write(expected[::-1])
    np.testing.assert_allclose(array[:], numbers[::-1])


@pytest.mark.parametrize(
    "units, calendar, number, expected",
    [
        ("days since 2000-01-01", "360_day", 59.5, "2000-02-30T12:00:00"),
        ("days since 0001-01-01", "noleap", 365 * 1999 + 59, "2000-03-01T00:00:00"),
        ("days since 1900-01-01", "julian", 59, "1900-02-29T00:00:00"),
        ("hours since 1-1-1 00:00:0.0", "standard", 17067072.0, "1948-01-01T00:00:00"),
    ],
)
def test_other_calendars(tmp_path, units, calendar, number, expected):
    attributes = {"units": units, "calendar": calendar}
    stored = zarr.create_array(tmp_path, data=np.array([number, 0]), attributes=attributes)
    times = arrayfs.open(tmp_path).decode()
    assert str(times[0].read()).startswith(expected)
    times[1] = expected
    assert stored[1] == number


def test_writes_that_cannot_be_held_store_nothing(tmp_path):
    expected = store(tmp_path / "a.zarr", climate()).t.values
    packed = arrayfs.open(f"{tmp_path}/a.zarr@/t")
    with pytest.raises(ReadOnly, match="decode=cf"):
        packed.cast("float32").write(KELVINS)
    for value in 1000.0, np.inf, 285 - 327.68:
        with pytest.raises(BadRequest, match="cannot be held"):
            packed.decode()[:, 0, 0] = [280, value]
    np.testing.assert_array_equal(packed.decode().read(), expected)
    plain = arrayfs.create(tmp_path / "b.zarr", shape=(2,), dtype="uint16", chunks=(1,))
    for value in 70000, -1, 1.5, np.nan:
        for target in plain, plain.cast(np.array(value).dtype):
            with pytest.raises(BadRequest, match="cannot be held"):
                target.write(np.array([1, value]))
    assert not plain.read().any()
    plain.cast("float64").write([1, 65535])
    assert plain.read().tolist() == [1, 65535]


@pytest.mark.parametrize("encoding", [*ENCODINGS, PACKED | {"add_offset": 200.0}])
@pytest.mark.parametrize("path", ["*.zarr@/t", "*.zarr/t"])
def test_joins_align_physical_values(tmp_path, encoding, path):
    first = store(tmp_path / "a.zarr", climate())
    turned = climate(start="2021-01-01").isel(lat=slice(None, None, -1)).transpose()
    second = store(tmp_path / "b.zarr", turned, encoding, 2)
    expected = xr.concat([first, second.reindex(lat=first.lat)], "time")
    found = joined(tmp_path, concatenate=path, axis="time")
    np.testing.assert_array_equal(found.decode().read(), expected.t)
    assert found.attributes["units"] == "K"
    means = expected.t.coarsen(lon=2).mean()
    np.testing.assert_allclose(found.downsample(1, 1, 2).decode().read(), means, atol=0.01)


def test_a_join_of_joins_is_aligned(tmp_path):
    first = store(tmp_path / "a.zarr", climate())
    store(tmp_path / "b.zarr", climate().isel(lat=slice(None, None, -1)))
    for name in "ab":
        document = {"concatenate": [f"{name}.zarr@/t"] * 2}
        (tmp_path / f"{name}.view.json").write_text(json.dumps(document))
    found = joined(tmp_path, stack=["a.view.json", "b.view.json"]).decode().read()
    np.testing.assert_array_equal(found[1, :2], first.t)


def test_times_with_different_epochs_are_joined(tmp_path):
    parts = [store(tmp_path / f"{y}.zarr", climate(start=f"{y}-01-01")) for y in (2020, 2021)]
    found = joined(tmp_path, concatenate="*.zarr@/time").read()
    np.testing.assert_array_equal(found, xr.concat(parts, "time").time)


@pytest.mark.parametrize(
    "other, cause",
    [
        (climate(units="degC"), "units"),
        (climate(lat=(1, 2, 3, 4)), "coordinates of lat differ"),
        (climate().rename(lat="y"), "has the axes"),
    ],
)
def test_parts_that_disagree_are_refused(tmp_path, other, cause):
    store(tmp_path / "a.zarr", climate())
    store(tmp_path / "b.zarr", other)
    for operation in "stack", "concatenate":
        with pytest.raises(Damaged, match=cause):
            joined(tmp_path, **{operation: "*.zarr@/t"})


def test_coordinates_may_spell_their_units_differently_but_not_have_others(tmp_path):
    def member(name, epoch, north, east="m", start="2020-01-01"):
        dataset = climate(start=start)
        dataset.time.encoding["units"] = epoch
        dataset.lat.attrs["units"], dataset.lon.attrs["units"] = north, east
        return store(tmp_path / name, dataset).t

    first = member("a.zarr", "days since 2020-01-01", "degrees_north")
    second = member("b.zarr", "hours since 1990-01-01", "degree_N")
    found = joined(tmp_path, stack=["a.zarr@/t", "b.zarr@/t"]).decode().read()
    np.testing.assert_array_equal(found, xr.concat([first, second], "member", join="exact"))
    member("c.zarr", "days since 2021-01-01", "degrees_north", start="2021-01-01")
    member("d.zarr", "days since 2020-01-01", "degrees_north", "mm")
    for name, cause in ("c", "coordinates of time differ"), ("d", "has the units"):
        with pytest.raises(Damaged, match=cause):
            joined(tmp_path, stack=["a.zarr@/t", f"{name}.zarr@/t"])


def test_zeros_of_a_labelled_array_are_not_gaps(tmp_path):
    array = arrayfs.create(tmp_path / "a", shape=(2,), dtype="u1", format="zarr2", labels=["x"])
    array[0] = 10
    assert arrayfs.open(tmp_path / "a").downsample(2).item() == 5


def test_a_default_fill_of_zero_marks_no_gaps_unless_xarray_wrote_it(tmp_path):
    document = {"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "|u1", "compressor": None}
    document |= {"filters": None, "fill_value": 0, "order": "C", "dimension_separator": "."}
    (tmp_path / ".zattrs").write_text('{"_ARRAY_DIMENSIONS": ["x"]}')
    (tmp_path / "0").write_bytes(bytes([10, 0]))
    for by_zarr_2, mean in (False, 5), (True, 10):
        (tmp_path / ".zarray").write_text(json.dumps(document, sort_keys=by_zarr_2))
        assert arrayfs.open(tmp_path, ttl=0).downsample(2).item() == mean


@pytest.mark.parametrize("labels", [["x"], None])
@pytest.mark.parametrize("fill, is_gap", [(0, False), (0, True), (4, False), (4, True)])
def test_a_copy_to_v2_has_the_gaps_of_its_source(tmp_path, fill, is_gap, labels):
    values, attributes = np.array([10, fill], "u1"), {"_FillValue": fill} if is_gap else {}
    options = {"fill_value": fill, "dimension_names": labels, "attributes": attributes}
    zarr.create_array(tmp_path / "a", data=values, **options)
    zarr.create_group(tmp_path / "b", zarr_format=2)
    command = [ARRAYFS, "copy", tmp_path / "a", tmp_path / "b/t", "--format", "zarr2"]
    subprocess.run(command, check=True, timeout=120)
    mean = 10 if is_gap else values.mean()
    assert arrayfs.open(tmp_path / "b/t").downsample(2).item() == mean
    if labels:
        assert xr.open_zarr(tmp_path / "b", consolidated=False).t.mean() == mean


@pytest.mark.parametrize("other", ["b.view.json", "deeper/b.view.json", "b.zarr@/t"])
def test_the_coordinates_behind_a_saved_path_are_compared(tmp_path, other):
    first = store(tmp_path / "a.zarr", climate())
    store(tmp_path / "b.zarr", climate().isel(lat=slice(None, None, -1)))
    store(tmp_path / "c.zarr", climate(lat=(1, 2, 3, 4)))
    (tmp_path / "deeper").mkdir()
    paths = {name: f"{name}.zarr@/t/slice=0:2" for name in "abc"} | {"deeper/b": "../b.view.json"}
    paths |= {"south": "a.zarr@/t/slice=:,:2", "north": "a.zarr@/t/slice=:,2:"}
    for name, path in paths.items():
        (tmp_path / f"{name}.view.json").write_text(json.dumps({"path": path}))
    found = joined(tmp_path, stack=["a.view.json", other]).decode().read()
    np.testing.assert_array_equal(found, [first.t, first.t])
    with pytest.raises(Damaged, match="coordinates of lat differ"):
        joined(tmp_path, concatenate=["c.view.json", other])
    assert joined(tmp_path, stack=["south.view.json", "north.view.json"]).shape == (2, 2, 2, 6)


def test_an_image_keeps_its_labels_channels_and_place(tmp_path):
    steps = [{"type": "scale", "scale": [1, 2, 2]}]
    steps.append({"type": "translation", "translation": [0, 100, 200]})
    axes = [{"name": "c", "type": "channel"}] + [{"name": n, "type": "space"} for n in "yx"]
    image = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    channels = [{"label": name} for name in "rgb"]
    ome = {"multiscales": [image], "image-label": {}, "omero": {"channels": channels}}
    group = zarr.create_group(tmp_path / "a.zarr", attributes={"ome": ome})
    group.create_array("0", data=np.tile(np.array([[4, 4], [4, 128]], "u1"), (3, 2, 2)))
    source = f"{tmp_path}/a.zarr@"
    assert (arrayfs.open(source).scale(0).downsample(1, 2, 2).read() == 4).all()
    view = f"{source}/slice=1:3,2:/downsample=1,2,2"
    assert arrayfs.open(view).attributes["ome"].keys() == {"image-label", "omero"}
    command = [
        Path(sys.executable).with_name("arrayfs"),
        "copy",
        view,
        f"{tmp_path}/b.zarr@/scale=0",
    ]
    subprocess.run(command, check=True, timeout=120)
    copied = zarr.open_group(tmp_path / "b.zarr").attrs["ome"]
    assert copied["omero"]["channels"] == channels[1:]
    assert "image-label" in copied
    found = copied["multiscales"][0]["datasets"][0]["coordinateTransformations"]
    assert found[1]["translation"] == [0, 105, 201]
