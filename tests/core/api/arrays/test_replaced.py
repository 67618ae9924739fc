"""What checking an open array's metadata catches, and what it costs."""

import os
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import arrayfs
from arrayfs.core.api.copying.passes import Pass
from tests.core.api.support import copy, reach


def stored(path, values=7, **options):
    options = {"shape": (64,), "dtype": "i4", "chunks": (4,)} | options
    array = zarr.create_array(path, overwrite=True, **options)
    array[...] = values
    return array


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def remote(gcs, **options):
    return arrayfs.open(f"{gcs.source}/a", **reach(gcs), **options)


@pytest.mark.parametrize("shards", [None, (16,)])
def test_within_the_ttl_a_deleted_array_gives_old_values_or_fails(tmp_path, shards):
    stored(tmp_path / "a", shards=shards)
    array = arrayfs.open(tmp_path / "a", ttl=3600)
    assert array[0] == 7
    shutil.rmtree(tmp_path / "a")
    assert array[0] == 7
    for _ in range(2):
        with pytest.raises(arrayfs.Changed, match="deleted"):
            array.read()


def test_chunks_that_another_handle_has_cached_are_not_misread(gcs):
    stored(gcs.root / "a")
    old = remote(gcs, ttl=3600)
    stored(gcs.root / "a", 1.5, dtype="f4")
    assert (remote(gcs, ttl=3600) == 1.5).all()
    for call in old.read, lambda: old.write(9), lambda: old.resize((4,)):
        with pytest.raises(arrayfs.Changed, match="dtype"):
            call()


def test_the_settings_of_a_filter_count(tmp_path):
    def scaled(scale):
        filters = [numcodecs.FixedScaleOffset(0, scale, "f4", "i2")]
        stored(tmp_path / "a", dtype="f4", zarr_format=2, filters=filters)

    scaled(10)
    array = arrayfs.open(tmp_path / "a")
    zarr.open_array(tmp_path / "a").attrs["note"] = "new"
    assert (array == 7).all()
    scaled(100)
    with pytest.raises(arrayfs.Changed, match="codec"):
        array.read()


def test_what_a_shrink_has_deleted_is_not_read_as_fill_values(tmp_path):
    other = stored(tmp_path / "a")
    array = arrayfs.open(tmp_path / "a")
    other.resize((8,))
    assert (array[:8] == 7).all()
    with pytest.raises(arrayfs.Changed, match="shrunk"):
        array[:9].read()


def test_a_web_server_is_checked_too(plain_http):
    stored(plain_http.root / "a")
    array = arrayfs.open(f"{plain_http.source}/a", ttl=3600)
    shutil.rmtree(plain_http.root / "a")
    with pytest.raises(arrayfs.Changed, match="deleted"):
        array.read()


@pytest.mark.parametrize("values", [7, 0], ids=["old", "absent"])
def test_all_chunks_of_a_read_share_their_checks(gcs, values):
    stored(gcs.root / "a", values)
    age(gcs.root)
    array = remote(gcs)
    gcs.log()
    assert (array == values).all()
    # One beside the 16 chunks, one after absent ones, and any repeats of a slow request.
    assert 1 <= [request.key for request in gcs.log()].count("a/zarr.json") <= 8


def test_an_old_array_that_is_renamed_into_place_is_noticed(gcs):
    stored(gcs.root / "a")
    age(gcs.root)
    array = remote(gcs, ttl=3600)
    assert array[0] == 7
    stored(gcs.root / "b", 1.5, dtype="f4")
    age(gcs.root / "b")
    shutil.rmtree(gcs.root / "a")
    (gcs.root / "b").rename(gcs.root / "a")
    with pytest.raises(arrayfs.Changed, match="dtype"):
        array.read()


@pytest.mark.parametrize(("lost", "resumes"), [("a", True), ("a/c", False)])
def test_a_copy_of_a_source_that_goes_away_is_not_published(tmp_path, monkeypatch, lost, resumes):
    stored(tmp_path / "a")
    copy_block = Pass.copy

    async def lose_source(*arguments):
        if (tmp_path / lost).exists():
            (tmp_path / lost).rename(tmp_path / "away")
        await copy_block(*arguments)

    with monkeypatch.context() as patch, pytest.raises(arrayfs.Changed, match="deleted"):
        patch.setattr(Pass, "copy", lose_source)
        copy(tmp_path / "a", tmp_path / "b")
    assert not (tmp_path / "b/zarr.json").exists()
    (tmp_path / "away").rename(tmp_path / lost)
    if not resumes:
        with pytest.raises(arrayfs.Exists, match="source has changed"):
            copy(tmp_path / "a", tmp_path / "b")
    copy(tmp_path / "a", tmp_path / "b", *["--overwrite"] * (not resumes))
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b")[...], 7)


@pytest.mark.parametrize("format", ["zarr2", "precomputed"])
@pytest.mark.parametrize("ttl", [0, 3600])
def test_chunks_under_other_names_are_found_when_their_folder_is_back(tmp_path, format, ttl):
    path = tmp_path / "a"
    arrayfs.create(path, shape=(4, 4, 4, 1), dtype="u1", chunks=(2, 2, 2, 1), format=format).write(
        7
    )
    for chunk in list(path.rglob("*-*" if format == "precomputed" else "?.?.?.?")):
        nested = chunk.parent / chunk.name.replace("_", "/").replace(".", "/")
        os.renames(chunk, nested)
    array = arrayfs.open(path, ttl=ttl)
    path.rename(tmp_path / "away")
    with pytest.raises(arrayfs.Changed, match="deleted"):
        array.read()
    (tmp_path / "away").rename(path)
    assert (array == 7).all()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("scale_factor", 0.5, 2.0),
        ("missing_value", 1, 7),
        ("units", "days since 2000-01-01", "days since 2020-01-01"),
    ],
)
def test_values_are_not_decoded_by_an_old_packing(gcs, zarr_format, key, old, new):
    stored(gcs.root / "a", zarr_format=zarr_format, attributes={key: old})
    array = remote(gcs, ttl=3600).decode()
    zarr.open_array(gcs.root / "a").attrs["note"] = "new"
    value = array[0].read()
    gcs.log()
    assert array[0] == value
    assert not gcs.log()
    stored(gcs.root / "a", zarr_format=zarr_format, attributes={key: new})
    for call in array.read, lambda: array.write(value):
        with pytest.raises(arrayfs.Changed, match=key):
            call()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_packing_that_is_new_is_noticed(gcs, zarr_format):
    stored(gcs.root / "a", zarr_format=zarr_format)
    array = remote(gcs, ttl=3600).decode()
    stored(gcs.root / "a", zarr_format=zarr_format, attributes={"scale_factor": 2.0})
    for call in array.read, lambda: array.write(1):
        with pytest.raises(arrayfs.Changed, match="scale_factor"):
            call()
