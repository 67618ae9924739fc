"""What attributes add to zarr: OME-Zarr's pyramids, and the labels and units of axes."""

import json

import numpy as np
import pytest
import tensorstore as ts

from arrayfs.core.base.errors import BadRequest, Damaged
from tests.core.formats.stores import under
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_group_objects, zarr_objects

IMAGE = ramp((2, 8, 6))
MEMBERS = {"full": IMAGE, "half": IMAGE[:, ::2, ::2], "labels/cells": IMAGE[0]}


def scale(*factors):
    return {"coordinateTransformations": [{"type": "scale", "scale": factors}]}


MULTISCALE = {
    "axes": [
        {"name": "c", "type": "channel"},
        *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx"),
    ],
    "datasets": [{"path": "full", **scale(1, 1, 1)}, {"path": "half", **scale(1, 2, 2)}],
    **scale(1, 0.5, 0.25),
}


def ome(version="0.4", members=MEMBERS, **changes):
    attributes = {"multiscales": [MULTISCALE | changes]}
    if version == "0.4":
        return zarr_group_objects(members, zarr_format=2, attributes=attributes)
    return zarr_group_objects(members, attributes={"ome": {"version": version, **attributes}})


@pytest.mark.parametrize("version", ["0.4", "0.5"])
async def test_an_image_is_its_finest_level_and_keeps_its_members(version):
    async with open_paths(ome(version)) as paths:
        np.testing.assert_array_equal(await paths.load("@"), IMAGE)
        info = await paths.info("@")
        assert (info["kind"], info["scales"]) == ("array", ["full", "half"])
        assert info["labels"] == ["c", "y", "x"]
        assert info["units"] == [None, "0.5 micrometer", "0.25 micrometer"]
        assert {"data.npy", "full", "half", "labels"} <= set(await paths.list("@"))
        np.testing.assert_array_equal(await paths.load("@/labels/cells"), IMAGE[0])
        for path in "@/scale=1", "@/scale=half", "@/half":
            np.testing.assert_array_equal(await paths.load(path), MEMBERS["half"])
            assert (await paths.info(path))["units"] == [None, "1 micrometer", "0.5 micrometer"]


async def test_old_versions_have_only_names():
    objects = ome(axes=["c", "y", "x"], datasets=[{"path": "full"}], coordinateTransformations=None)
    async with open_paths(objects) as paths:
        info = await paths.info("@")
    assert (info["labels"], info["units"]) == (["c", "y", "x"], [None] * 3)


@pytest.mark.parametrize("datasets", [[], 7, [{"path": 0}], [{"path": "gone"}], [{"path": "."}]])
async def test_a_group_with_no_usable_pyramid_stays_a_group(datasets):
    async with open_paths(ome(datasets=datasets)) as paths:
        assert (await paths.info("@"))["kind"] == "group"
        np.testing.assert_array_equal(await paths.load("@/full"), IMAGE)


async def test_a_missing_level_hides_no_other():
    async with open_paths(ome(members={"full": IMAGE})) as paths:
        np.testing.assert_array_equal(await paths.load("@/scale=0"), IMAGE)
        with pytest.raises(Damaged, match="level 'half' is missing"):
            await paths.node("@/scale=1")


async def test_a_plain_array_has_only_level_0():
    async with open_paths(zarr_objects(IMAGE, (2, 4, 4))) as paths:
        np.testing.assert_array_equal(await paths.load("@/scale=0"), IMAGE)
        with pytest.raises(BadRequest, match="one level only"):
            await paths.node("@/scale=1")


@pytest.mark.parametrize("zarr_format", [2, 3])
async def test_xarray_keeps_units_with_the_coordinates(zarr_format):
    def variable(name, values, dimensions, **attributes):
        if zarr_format == 2:
            options = {"attributes": attributes | {"_ARRAY_DIMENSIONS": dimensions}}
        else:
            options = {"attributes": attributes, "dimension_names": dimensions}
        return under(name, zarr_objects(values, values.shape, zarr_format=zarr_format, **options))

    objects = variable("temp", IMAGE, ["time", "lat", "lon"], units="K")
    objects |= variable("lat", ramp((8,)), ["lat"], units="degrees_north")
    objects |= variable("lon", ramp((3,)), ["other"], units="m")
    objects |= {"time/.zattrs": b"{", "time/zarr.json": b"{"}
    async with open_paths(objects) as paths:
        info = await paths.info("temp@")
    assert info["labels"] == ["time", "lat", "lon"]
    assert info["units"] == [None, "degrees_north", None]


async def test_units_as_tensorstore_writes_them():
    spec = {"driver": "zarr3", "kvstore": "memory://"}
    units = ["4.5 nm", None, "s", [1e-9, "m"]]
    array = ts.open(spec, create=True, dtype="uint8", shape=[1] * 4, dimension_units=units).result()
    async with open_paths({"zarr.json": array.kvstore["zarr.json"]}) as paths:
        assert (await paths.info("@"))["units"] == ["4.5 nm", None, "1 s", "1e-09 m"]


async def test_netcdf_names_its_dimensions_by_path():
    objects = zarr_objects(IMAGE[0], (4, 4), zarr_format=2)
    document = json.loads(objects[".zarray"]) | {"_nczarr_array": {"dimrefs": ["/g/y", "/x"]}}
    async with open_paths(objects | {".zarray": json.dumps(document).encode()}) as paths:
        assert (await paths.info("@"))["labels"] == ["y", "x"]
