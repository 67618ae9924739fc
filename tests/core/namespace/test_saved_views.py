"""`NAME.view.json`: what it can name, and what it must not."""

import functools
import json

import numpy as np
import pytest

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge
from tests.core.formats.stores import under
from tests.support import view_model
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_group_objects, zarr_objects

DAYS = ramp((11, 4, 6))
assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)


@functools.cache
def arrays():
    objects = {"days/.hidden": b"", "days/README": b"text"}
    for number, day in enumerate(DAYS):
        objects |= under(
            f"days/{number}.zarr", zarr_objects(day, (3, 4), dimension_names=["y", "x"])
        )
    objects |= under("odd@", zarr_objects(DAYS[1], (4, 6)))
    return objects | under("group", zarr_group_objects({"a": DAYS[2]}))


def source(**views):
    saved = {f"{name}.view.json": json.dumps(view).encode() for name, view in views.items()}
    return open_paths(arrays() | saved)


@pytest.mark.parametrize(
    "document, expected",
    [
        ({"version": 1, "path": "days/3.zarr@/slice=1:/cast=float32"}, DAYS[3, 1:].astype("f4")),
        ({"path": "./days//../days/3.zarr/", "description": "no @"}, DAYS[3]),
        ({"path": "days/3.zarr/@"}, DAYS[3]),
        ({"path": "odd@"}, DAYS[1]),
        ({"path": "odd@@/slice=0"}, DAYS[1, 0]),
        ({"path": "group@/a"}, DAYS[2]),
        ({"stack": "days/*.zarr"}, DAYS),
        ({"version": "1", "stack": "days/*.zarr", "axis": 0.0, "label": None}, DAYS),
        ({"stack": "d*/1*.zarr@/slice=x=2", "axis": -1}, DAYS[[1, 10], :, 2].T),
        ({"stack": ["days/5.zarr@/slice=1,1", "group@/a/slice=0,0"]}, DAYS[[5, 2], [1, 0], [1, 0]]),
        ({"concatenate": ["days/*.zarr@"], "axis": "x"}, np.concatenate(DAYS, 1)),
        (
            {"concatenate": ["days/0.zarr@/slice=:1", "days/1.zarr@/slice=:0", "days/2.zarr"]},
            np.concatenate([DAYS[0, :1], DAYS[2]]),
        ),
    ],
)
async def test_a_saved_view_is_that_array(document, expected):
    async with source(it=document) as paths:
        assert_equal(await paths.load("it.view.json@"), expected)


async def test_paths_start_at_the_views_folder_and_may_name_other_views():
    views = {
        "days/all": {"stack": "*.*", "label": "day"},
        "a/b/c": {"path": "../../days/all.view.json"},
    }
    async with source(**views) as paths:
        assert_equal(await paths.load("a/b/c.view.json@/slice=day=7"), DAYS[7])
        assert (await paths.info("a/b/c.view.json@"))["labels"] == ["day", "y", "x"]


async def test_random_views_of_joined_arrays_match_the_model():
    parts = [f"days/{n}.zarr@/slice=:,{n % 7}:/cast=int32" for n in range(11)]
    joined = np.concatenate([day[:, n % 7 :] for n, day in enumerate(DAYS)], 1).astype("int32")
    views = {"cube": {"stack": "days/*.zarr", "axis": 1}, "row": {"concatenate": parts, "axis": 1}}
    models = {
        "cube": view_model.Model(DAYS.transpose(1, 0, 2), (0, 0, 0), ("y", "", "x")),
        "row": view_model.Model(joined, (0, 0), ("y", "x")),
    }
    async with source(**views) as paths:
        for seed in range(40):
            name = list(models)[seed % 2]
            random = np.random.default_rng(seed)
            steps = [*view_model.INDEX_STEPS, view_model.downsample_step]
            names, model = view_model.random_chain(random, models[name], 3, steps)
            found = await paths.load("/".join([f"{name}.view.json@", *names]))
            assert_equal(found, model.values, str(names))


async def test_one_day_of_a_cube_needs_only_that_day():
    damaged = {key: b"junk" for key in arrays() if "/c/" in key and "/4.zarr/" not in key}
    view = {"cube.view.json": b'\xef\xbb\xbf{"stack": "days/*.zarr"}\r\n'}
    async with open_paths(arrays() | damaged | view) as paths:
        assert_equal(await paths.load("cube.view.json@/slice=4"), DAYS[4])


@pytest.mark.parametrize(
    "document, cause",
    [
        ([], "must be an object"),
        ({}, "exactly one of"),
        ({"path": "odd@", "stack": []}, "exactly one of"),
        ({"version": 2, "paths": 1}, "version is 2"),
        ({"stak": []}, "did you mean stack"),
        ({"path": "odd@", "axis": 0}, "'axis' means nothing"),
        ({"path": 5}, "path must be text"),
        ({"stack": [["a"]]}, "each path must be text"),
        ({"stack": []}, "names no arrays"),
        ({"stack": "days/*.n5"}, "nothing matches"),
        ({"stack": "days/*"}, "README: not of any format"),
        ({"stack": ["group"]}, "is a group, not an array"),
        ({"stack": "odd@@", "axis": 3}, "no axis 3"),
        ({"concatenate": "odd@@", "axis": "t"}, "no axis is labelled"),
        ({"concatenate": "odd@@", "axis": True}, "axis must be"),
        ({"stack": ["odd@@", "odd@@/slice=1:"]}, "does not fit"),
        ({"concatenate": ["odd@@", "odd@@/slice=1"]}, "does not fit"),
        ({"concatenate": ["odd@@", "odd@@/cast=int8"]}, "same cast="),
        ({"path": "days/99.zarr"}, "no such file"),
        ({"path": "odd@@/slice=99"}, "out of bounds"),
        ({"path": "odd@@/data.npy"}, "must end at a folder"),
        ({"path": "a\0b"}, "out of the source"),
        ({"path": "\ud800"}, "no valid text"),
        ({"path": "it.view.json"}, "cycle"),
        ({"stack": ["odd@@", "days/../other.view.json@/slice=0"]}, "cycle"),
    ],
)
async def test_a_bad_saved_view_names_itself_and_the_cause(document, cause):
    async with source(it=document, other={"path": "it.view.json@"}) as paths:
        with pytest.raises(Damaged, match=f"it.view.json: .*{cause}"):
            await paths.node("it.view.json@")


async def test_it_cannot_reach_outside_the_source(tmp_path):
    (tmp_path / "source").mkdir()
    for key, data in under("other.zarr", zarr_objects(DAYS[0], (4, 6))).items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(data)
    outside = tmp_path / "other.zarr"
    for path in "../other.zarr@", "a/../../other.zarr", "..@", "../*", outside, outside.as_uri():
        for key in "path", "stack":
            (tmp_path / "source/it.view.json").write_text(json.dumps({key: str(path)}))
            async with open_paths(tmp_path / "source") as paths:
                with pytest.raises(Damaged, match="leads out of the source"):
                    await paths.node("it.view.json@")


@pytest.mark.parametrize(
    "views, cause",
    [
        ({f"v{n}": {"path": f"v{n + 1}.view.json"} for n in range(20)}, "nested"),
        (
            {f"v{n}": {"concatenate": [f"v{n + 1}.view.json"] * 10} for n in range(7)}
            | {"v7": {"path": "odd@"}},
            "more paths",
        ),
        (
            {f"v{n}": {"path": f"v{n + 1}.view.json@" + "/cast=i4/cast=i8" * 30} for n in range(7)}
            | {"v7": {"path": "odd@"}},
            "more views",
        ),
        ({"v0": {"stack": ["days/*0.zarr"] * 20}}, "more names"),
        ({"v0": {"path": "odd@", "description": " " * limits.SAVED_VIEW_BYTES}}, "over the limit"),
    ],
)
async def test_a_small_file_cannot_stand_for_unbounded_work(views, cause, monkeypatch):
    monkeypatch.setattr(limits, "SAVED_VIEW_PATHS", 200)
    monkeypatch.setattr(limits, "WILDCARD_NAMES", 200)
    async with source(**views) as paths:
        with pytest.raises(TooLarge, match=cause):
            await paths.node("v0.view.json@")
