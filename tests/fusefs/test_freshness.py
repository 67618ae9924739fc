"""What readers see when the bucket changes under the mount."""

import errno
import os
import time

import numpy as np
import pytest

from tests.support.mounts import open_while_changing, raises_errno, run
from tests.support.samples import assert_holds, noise, ramp, zarr_objects
from tests.support.servers import Folder

MiB = 1 << 20


@pytest.fixture(scope="module", params=["gs", "local"])
def live(request, module_gcs, module_mount, tmp_path_factory):
    """A bucket and its mount at --ttl 0, with too little memory to prefetch a large file whole."""
    bucket = module_gcs if request.param == "gs" else Folder(tmp_path_factory.mktemp("local"))
    return bucket, module_mount(bucket, "--ttl", "0", "--memory", "32M")


def assert_old_or_stale(file, old):
    for offset in reversed(range(0, len(old), MiB)):
        try:
            # The kernel gives the pages that it has, and the error at the read after that.
            stop = min(len(old), offset + MiB)
            while offset < stop:
                data = os.pread(file.fileno(), stop - offset, offset)
                assert data and data == old[offset : offset + len(data)]
                offset += len(data)
        except OSError as error:
            assert error.errno == errno.ESTALE


@pytest.mark.parametrize("size", [10_000, 40 * MiB])
def test_an_open_file_never_mixes_versions(live, size):
    bucket, mnt = live
    name, old, new = f"mixed{size}", b"o" * size, b"n" * size
    bucket.put(name, old)
    with open_while_changing(mnt / name) as file:
        assert file.read(100) == old[:100]
        bucket.put(name, new)
        assert_old_or_stale(file, old)
        # Neither handle may fill the page cache for the other.
        assert (mnt / name).read_bytes() == new
        assert_old_or_stale(file, old)
    assert (mnt / name).read_bytes() == new


@pytest.mark.parametrize("change", ["shrink", "delete"])
def test_an_open_file_never_ends_early(live, change):
    bucket, mnt = live
    old = b"o" * (40 * MiB)
    bucket.put(change, old)
    with open_while_changing(mnt / change) as file:
        assert file.read(100) == old[:100]
        if change == "shrink":
            bucket.put(change, b"short")
        else:
            bucket.delete(change)
        assert_old_or_stale(file, old)


def test_every_open_sees_the_latest(live):
    bucket, mnt = live
    path = mnt / "changing/file"
    assert not path.exists()
    for data in b"one", b"two", b"longer", b"", b"end":
        bucket.put("changing/file", data)
        assert (path.read_bytes(), path.stat().st_size) == (data, len(data))
    bucket.put("changing/other", b"")
    assert sorted(os.listdir(path.parent)) == ["file", "other"]
    bucket.delete("changing/file")
    assert os.listdir(path.parent) == ["other"]
    with raises_errno(errno.ENOENT):
        path.read_bytes()


def test_every_open_sees_the_latest_array(live):
    bucket, mnt = live
    for values in ramp((8, 8)), ramp((8, 8)) + 1, ramp((12, 8), "float32"):
        bucket.put_all(zarr_objects(values, (4, 4)), "changing.zarr")
        assert_holds(mnt / "changing.zarr@", values)
        assert_holds(mnt / "changing.zarr@/slice=-1", values[-1])
    bucket.delete("changing.zarr/c/0/0")
    values[:4, :4] = 0
    assert_holds(mnt / "changing.zarr@", values)


def test_an_old_handle_does_not_refill_an_array_file_for_a_new_one(live):
    bucket, mnt = live
    old, new = ramp((512, 512)), ramp((512, 512)) + 1
    path = mnt / "refilled.zarr@/data.raw"
    bucket.put_all(zarr_objects(old, (256, 256)), "refilled.zarr")
    with open(path, "rb") as first:
        bucket.put_all(zarr_objects(new, (256, 256)), "refilled.zarr")
        with open(path, "rb") as second:
            assert len(first.read()) == old.nbytes
            assert second.read() == new.tobytes()


def test_cp_works_at_ttl_0(live, tmp_path):
    """cp refuses a file whose inode changes between its stat and its open."""
    bucket, mnt = live
    values = ramp((100, 100))
    bucket.put("copied.bin", noise(300_000))
    bucket.put_all(zarr_objects(values, (50, 50)), "copied.zarr")
    inside = mnt / "copied.zarr@"
    run("cp", mnt / "copied.bin", inside / "data.npy", inside / "slice=3/data.raw", tmp_path)
    run("cp", "-r", "--no-preserve=mode", inside, tmp_path / "whole")
    assert (tmp_path / "copied.bin").read_bytes() == noise(300_000)
    np.testing.assert_array_equal(np.load(tmp_path / "data.npy"), values)
    assert (tmp_path / "data.raw").read_bytes() == values[3].tobytes()
    assert_holds(tmp_path / "whole", values)


def test_changes_show_after_the_ttl(gcs, mount):
    values = ramp((8, 8))
    gcs.put_all({"changed": b"old", "deleted": b"old"})
    gcs.put_all(zarr_objects(values, (4, 4)), "a.zarr")
    mnt = mount(gcs, "--ttl", "1")
    assert sorted(os.listdir(mnt)) == ["a.zarr", "changed", "deleted"]
    assert (mnt / "changed").read_bytes() == (mnt / "deleted").read_bytes() == b"old"
    assert not (mnt / "added").exists()
    assert_holds(mnt / "a.zarr@", values)

    gcs.put_all({"changed": b"new", "added": b"new"})
    gcs.delete("deleted")
    gcs.put_all(zarr_objects(values + 1, (4, 4)), "a.zarr")
    # A lookup just before the end of the TTL must not start it again in the kernel.
    time.sleep(0.7)
    (mnt / "changed").stat()
    (mnt / "a.zarr@/slice=0/data.raw").read_bytes()
    time.sleep(0.5)

    assert (mnt / "changed").read_bytes() == (mnt / "added").read_bytes() == b"new"
    assert not (mnt / "deleted").exists()
    assert sorted(os.listdir(mnt)) == ["a.zarr", "added", "changed"]
    assert_holds(mnt / "a.zarr@", values + 1)
    assert_holds(mnt / "a.zarr@/slice=0", values[0] + 1)


@pytest.mark.parametrize("name", ["data.npy", "data.raw"])
@pytest.mark.parametrize("rows", [64, 8192])
def test_a_chunk_that_leaves_the_caches_halfway_is_not_torn(gcs, mount, name, rows):
    old = np.ones((rows, 1024), "uint8")
    gcs.put_all(zarr_objects(old, old.shape), "a")
    inside = mount(gcs, "--allow-writes") / "a@"
    with open_while_changing(inside / name) as file:
        assert file.read(old.size // 4)[-1] == 1
        np.save(inside / "data.npy", old * 2)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        try:
            assert set(file.read()) == {1}
        except OSError as error:
            assert error.errno == errno.ESTALE
    assert (inside / name).read_bytes()[-old.size :] == (old * 2).tobytes()
