"""The `@` rules, and groups."""

import errno
import os

import numpy as np
import pytest

from tests.support.mounts import raises_errno
from tests.support.samples import assert_holds, info, ramp, zarr_group_objects, zarr_objects

VALUES = ramp((6, 7))
ARRAY = zarr_objects(VALUES, (4, 4))
FILES = ["data.npy", "data.raw", "info.json"]
MEMBERS = {"a": ramp((3,)), "sub/b": ramp((4, 2), "float32"), "sub/deeper/c": ramp((5,), "int8")}
AWKWARD = {"info.json": ramp((1,)), "slice=0": ramp((2,)), "slice%3D0": ramp((3,)), "x": ramp((4,))}


@pytest.fixture(scope="module")
def bucket(module_gcs):
    gcs = module_gcs
    for name in "vol.zarr", "no-extension", "misnamed.txt", "shadowed", "overlaid":
        gcs.put_all(ARRAY, f"top/{name}")
    gcs.put_all({"shadowed@": b"real", "overlaid@/file": b"real", "notes.txt": b"text"}, "top")
    gcs.put("top/folder/file", b"text")
    for version in 2, 3:
        group = zarr_group_objects(MEMBERS, zarr_format=version, attributes={"by": "me"})
        gcs.put_all(group, f"v{version}")
    gcs.put_all(zarr_group_objects(AWKWARD), "awkward")
    return gcs


@pytest.fixture(scope="module")
def mnt(bucket, module_mount):
    return module_mount(bucket)


TOP = [
    *["folder", "misnamed.txt", "no-extension", "notes.txt", "overlaid", "overlaid@"],
    *["shadowed", "shadowed@", "vol.zarr"],
]


def test_an_inside_lists_its_three_files_and_is_never_listed(mnt):
    assert (mnt / "top/vol.zarr@/slice=0").is_dir()
    assert sorted(os.listdir(mnt / "top/vol.zarr@")) == FILES
    assert sorted(os.listdir(mnt / "top")) == TOP


def test_the_stored_objects_stay_visible(mnt):
    assert sorted(os.listdir(mnt / "top/vol.zarr")) == ["c", "zarr.json"]
    assert {key: (mnt / "top/vol.zarr" / key).read_bytes() for key in ARRAY} == ARRAY


@pytest.mark.parametrize("name", ["vol.zarr", "no-extension", "misnamed.txt"])
def test_formats_are_recognised_by_content(mnt, name):
    assert_holds(mnt / f"top/{name}@", VALUES)


def test_a_real_name_wins_and_a_second_at_reaches_the_inside(mnt):
    assert (mnt / "top/shadowed@").read_bytes() == b"real"
    assert os.listdir(mnt / "top/overlaid@") == ["file"]
    assert_holds(mnt / "top/shadowed@@", VALUES)
    assert_holds(mnt / "top/overlaid@@", VALUES)


@pytest.mark.parametrize(
    "path",
    [
        "@",
        "top/notes.txt@",
        "top/folder@",
        "top/absent@",
        "top/vol.zarr@/absent",
        "top/vol.zarr@/zarr.json",
        "top/vol.zarr/data.npy",
        "top/vol.zarr/slice=0",
        "v3@/absent",
        "v3@/data.raw",
    ],
)
def test_what_has_no_inside_does_not_exist(mnt, path):
    with raises_errno(errno.ENOENT):
        (mnt / path).stat()


def test_a_lone_at_is_the_inside_of_the_source(bucket, mount):
    mnt = mount(f"{bucket.source}/top/vol.zarr", *bucket.flags)
    assert_holds(mnt / "@", VALUES)
    assert_holds(mnt / "@/slice=2", VALUES[2])
    assert sorted(os.listdir(mnt)) == ["c", "zarr.json"]


def test_list_views_shows_insides(bucket, mount):
    mnt = mount(bucket, "--list-views")
    entries = list(os.scandir(mnt / "top"))
    names = [entry.name for entry in entries]
    assert len(set(names)) == len(names)
    assert {*TOP, "vol.zarr@", "no-extension@"} <= set(names)
    assert all(entry.is_dir() for entry in entries if entry.name not in TOP)
    assert (mnt / "top/shadowed@").read_bytes() == b"real"
    assert sorted(os.listdir(mnt / "top/vol.zarr@")) == FILES
    assert_holds(mnt / "top/vol.zarr@", VALUES)


@pytest.mark.parametrize("group", ["v2", "v3"])
def test_a_group_has_a_folder_for_each_member(mnt, group):
    inside = mnt / f"{group}@"
    assert sorted(os.listdir(inside)) == ["a", "info.json", "sub"]
    assert sorted(os.listdir(inside / "sub")) == ["b", "deeper", "info.json"]
    for folder in inside, inside / "sub", inside / "sub/deeper":
        assert info(folder)["kind"] == "group"
        assert {"format", "files", "views"} <= set(info(folder))
    assert info(inside)["attributes"] == {"by": "me"}
    for path, values in MEMBERS.items():
        assert_holds(inside / path, values)
        assert_holds(mnt / group / f"{path}@", values)
    assert_holds(mnt / group / "sub@/b/slice=1:3", MEMBERS["sub/b"][1:3])


def test_members_with_awkward_names_are_escaped(mnt):
    inside = mnt / "awkward@"
    folders = [path for path in inside.iterdir() if path.is_dir()]
    assert sorted(len(np.load(folder / "data.npy")) for folder in folders) == [1, 2, 3, 4]
    assert not any("=" in folder.name for folder in folders)
    assert info(inside)["kind"] == "group"
