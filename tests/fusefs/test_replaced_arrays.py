"""Arrays that are deleted, moved or replaced under a mount: old values, new values or ESTALE."""

import errno
import os
import shutil

import numpy as np
import pytest
import zarr

import arrayfs
from arrayfs.core.io.activity import watch
from arrayfs.core.stores.sources import Access, open_backend
from tests.core.writing.support import DRIVERS
from tests.support import servers
from tests.support.inprocess import open_paths
from tests.support.mounts import open_while_changing, raises_errno

SHAPE = (512, 512, 17, 1)  # Too large to be read at `open`.
LAST = 4 * (np.prod(SHAPE) - 1)


def create(path, value, format="zarr3", **options):
    options = {"shape": SHAPE, "dtype": "i4", "chunks": (64, 512, 17, 1)} | options
    arrayfs.create(path, format=format, overwrite=True, **options).write(value)


@pytest.fixture(scope="module", params=["local", "gcs"])
def site(request, module_mount, module_gcs, tmp_path_factory):
    is_local = request.param == "local"
    bucket = servers.Folder(tmp_path_factory.mktemp("local")) if is_local else module_gcs
    return bucket, module_mount(bucket, "--allow-writes", "--ttl", "3600")


@pytest.fixture
def paths(site):
    """Where an array is stored, and its file. The mount makes the folder, so it sees it at once."""
    (bucket, mnt), name = site, os.urandom(4).hex()
    (mnt / name).mkdir()
    return bucket.root / name / "a", mnt / name / "a@/data.raw"


@pytest.mark.parametrize("format", DRIVERS)
def test_a_moved_array_gives_no_zeros_even_once_it_is_back(paths, format):
    stored, raw = paths
    create(stored, 7, format)
    with open_while_changing(raw) as file:
        away = stored.rename(stored.with_name("b"))
        with raises_errno(errno.ESTALE):
            os.pread(file.fileno(), 4, LAST)
        away.rename(stored)
        assert (np.fromfile(raw, "i4") == 7).all()


@pytest.mark.parametrize("format", DRIVERS)
@pytest.mark.parametrize("change", [{"dtype": "f4"}, {"chunks": (512, 64, 17, 1)}], ids=str)
def test_a_replaced_array_is_not_read_with_its_old_metadata(paths, format, change):
    stored, raw = paths
    create(stored, 7, format)
    with open_while_changing(raw) as file:
        assert os.pread(file.fileno(), 4, 0) == np.int32(7).tobytes()
        create(stored, 2, format, **change)
        with raises_errno(errno.ESTALE):
            os.pread(file.fileno(), 4, LAST)
    assert (np.fromfile(raw, change.get("dtype", "i4")) == 2).all()


def test_new_attributes_disturb_no_reader(paths):
    stored, raw = paths
    create(stored, 7)
    with open_while_changing(raw) as file:
        zarr.open_array(stored).attrs["note"] = "new"
        assert os.pread(file.fileno(), 4, LAST) == np.int32(7).tobytes()


@pytest.mark.parametrize("format", DRIVERS)
@pytest.mark.parametrize("change", ["dtype", "shape", "deleted"])
def test_an_open_writer_stores_nothing_in_another_array(paths, format, change):
    stored, raw = paths
    create(stored, 7, format)
    file = os.open(raw, os.O_WRONLY)
    os.pwrite(file, np.int32(9).tobytes(), LAST)
    if change == "deleted":
        shutil.rmtree(stored)
    else:
        create(stored, 7, format, **{change: "f4" if change == "dtype" else (500, *SHAPE[1:])})
    before = {path: path.stat().st_mtime_ns for path in stored.rglob("*")}
    with raises_errno(errno.ESTALE):
        os.close(file)
    assert {path: path.stat().st_mtime_ns for path in stored.rglob("*")} == before


def test_opening_for_writing_finds_the_new_array(paths):
    stored, raw = paths
    create(stored, 7)
    raw.stat()
    create(stored, 2, dtype="f4")
    np.save(raw.with_suffix(".npy"), np.full(SHAPE, 9, "f4"))
    assert (np.fromfile(raw, "f4") == 9).all()


def put_array(gcs, folder, value, updated):
    create(folder, value, "precomputed", shape=(128, 512, 17, 1), dtype=value.dtype)
    for file in filter(os.path.isfile, folder.rglob("*")):
        gcs.put(f"a/{file.relative_to(folder)}", file.read_bytes(), updated=updated)


def test_cached_chunks_with_old_times_are_not_read_with_other_metadata(gcs, mount, tmp_path):
    """A store that can rename a folder keeps the times of its objects."""
    put_array(gcs, tmp_path, np.int32(7), updated=1e9)
    mnt = mount(gcs, "--ttl", "3600")
    with (
        open_while_changing(mnt / "a@/data.raw") as first,
        open_while_changing(mnt / "a@/cast=float64/data.raw") as second,
    ):
        put_array(gcs, tmp_path, np.float32(1.5), updated=1e9)
        for file in first, second:
            with raises_errno(errno.ESTALE):
                os.pread(file.fileno(), 1 << 23, 0)
            assert np.load(mnt / "a@/data.npy").flat[0] == 1.5


async def test_the_time_of_a_chunk_is_known_to_the_second(module_gcs, tmp_path):
    """It decides whether the metadata must be checked after the chunk has arrived."""
    put_array(module_gcs, tmp_path, np.int32(7), updated=1_700_000_001)
    async with open_paths(open_backend(module_gcs.source, Access(True, module_gcs.url))) as paths:
        activity = watch(paths.bucket.engine, paths.bucket.source, "a/", "a/info")
        await paths.read("a@/data.raw")
        assert activity.newest_ns == 1_700_000_001e9
