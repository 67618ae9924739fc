"""Ordinary tools on the files of a mount, with the saved views and the plugin of the manual."""

import errno
import tomllib

import dask.array
import nrrd
import numpy as np
import pandas as pd
import pytest
import tensorstore as ts
import tifffile
import xarray
import zarr
from PIL import Image

from tests.support.docs import examples
from tests.support.mounts import raises_errno
from tests.support.samples import assert_holds, info, ramp, zarr_group_objects, zarr_objects

VOLUME = np.random.default_rng(0).integers(0, 256, (20, 150, 170), "uint16")
VIEW, EXPECTED = "slice=1:,3:/transpose=z,x,y", VOLUME[1:, 3:].transpose(0, 2, 1)
assert_equal = np.testing.assert_array_equal


def install_plugins(folder):
    """What pip leaves behind for the manual's package, and three verbs that must not count."""
    project = tomllib.loads(examples("extending.md", "toml")[0])["project"]
    (folder / "arrayfs_gradient.py").write_text(examples("extending.md", "python")[1])
    (folder / "usurper.py").write_text(
        "import arrayfs\nSLICE = arrayfs.Verb('slice', arrayfs.Array, '', None)"
    )
    verbs = project["entry-points"]["arrayfs.verbs"]
    verbs |= {"slice": "usurper:SLICE", "lost": "not_installed:VERB", "odd": "math:pi"}
    metadata = folder / "arrayfs_gradient-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in verbs.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[arrayfs.verbs]", *lines]))


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount, tmp_path_factory):
    volume = zarr_objects(VOLUME, (8, 64, 64), dimension_names=["z", "y", "x"])
    module_gcs.put_all(volume, "vol")
    module_gcs.put_all(volume | {"c/0/0/0": b"junk"}, "damaged")
    module_gcs.put_all(zarr_objects(ramp((170, 1, 1)), (64, 1, 1)), "brain.zarr")
    for day in 9, 10:
        module_gcs.put_all(
            zarr_group_objects({"temperature": ramp((3,)) + day}), f"days/{day}.zarr"
        )
    for year, dtype in (2023, "float32"), (2024, "uint8"):
        objects = zarr_objects(ramp((2,), dtype), (2,), dimension_names=["time"])
        module_gcs.put_all(objects, f"{year}.zarr")
    views = enumerate(examples("views.md", "json"))
    module_gcs.put_all({f"{number}.view.json": text.encode() for number, text in views})
    install_plugins(packages := tmp_path_factory.mktemp("packages"))
    return module_mount(module_gcs, env={"PYTHONPATH": str(packages)})


def test_pictures_and_tables(mnt):
    assert_equal(tifffile.imread(mnt / f"vol@/{VIEW}/data.tif"), VOLUME[1:, 3:])
    assert_equal(tifffile.memmap(mnt / "vol@/data.tif", mode="r")[7], VOLUME[7])
    assert_equal(nrrd.read(str(mnt / f"vol@/{VIEW}/data.nrrd"), index_order="C")[0], EXPECTED)
    with Image.open(mnt / "vol@/slice=z=4/window=0,255/data.png") as image:
        assert_equal(image, VOLUME[4])
    assert_equal(pd.read_csv(mnt / f"vol@/{VIEW}/slice=2/data.csv", header=None), EXPECTED[2])


def test_zarr_readers(mnt):
    store = str(mnt / f"vol@/{VIEW}/data.zarr")
    assert_equal(zarr.open_array(store, mode="r")[...], EXPECTED)
    assert_equal(dask.array.from_zarr(store).max(axis=0).compute(), EXPECTED.max(axis=0))
    spec = {"driver": "zarr3", "kvstore": f"file://{store}/"}
    assert_equal(ts.open(spec).result().read().result(), EXPECTED)
    with xarray.open_zarr(mnt / f"vol@/{VIEW}/dataset.zarr") as dataset:
        assert dataset["data"].dims == ("z", "x", "y")
        assert_equal(dataset["data"].isel(x=5).values, EXPECTED[:, 5], strict=True)


def test_a_damaged_chunk_is_no_fill_value_to_zarr(mnt):
    array = zarr.open_array(mnt / "damaged@/data.zarr", mode="r")
    assert_equal(array[19], VOLUME[19])
    with raises_errno(errno.EIO):
        array[0]


def test_why_names_the_view_that_mends_a_refusal(mnt):
    with raises_errno(errno.EINVAL):
        (mnt / "vol@/data.png").stat()
    assert "slice=0/data.png" in mnt.why("vol@/data.png")


def test_the_saved_views_of_the_manual(mnt):
    assert_holds(mnt / "0.view.json@", ramp((170, 1, 1))[100:164])
    assert_holds(mnt / "1.view.json@", np.stack([ramp((3,)) + 9, ramp((3,)) + 10]))
    assert_holds(mnt / "2.view.json@", np.array([1, 2, 1, 2], "float32"))


def test_the_plugin_of_the_manual(mnt):
    assert_holds(mnt / "vol@/slice=4/gradient=1", np.gradient(VOLUME[4].astype("f4"), axis=1))
    with raises_errno(errno.EINVAL):
        (mnt / "vol@/gradient=3").stat()
    assert {"gradient", "lost", "odd"} & set(info(mnt / "vol@")["views"]) == {"gradient"}
    assert "not_installed" in mnt.why("vol@/lost=1")
