"""Damaged data and bad paths: the errno, and the sentence from `arrayfs why`."""

import errno
import os
from contextlib import suppress

import numpy as np
import pytest

from tests.support.mounts import eventually_read, raises_errno, wait_for
from tests.support.samples import assert_holds, chunk_grid, ramp, with_metadata, zarr_objects

VALUES = ramp((8, 8))
GOOD = zarr_objects(VALUES, (4, 4))
RAW = zarr_objects(VALUES, (4, 4), compressors=None)
SHARDED = zarr_objects(VALUES, (2, 2), shards=(4, 4))
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
LARGE = ramp((20, 512, 1024))

BAD_CHUNKS = {
    "cut": GOOD | {"c/1/0": GOOD["c/1/0"][:-9]},
    "junk": GOOD | {"c/1/0": b"junk" * 9},
    "hollow": GOOD | {"c/1/0": b""},
    "short": RAW | {"c/1/0": RAW["c/1/0"][:-2]},
    "index": SHARDED | {"c/1/0": SHARDED["c/1/0"][:-4] + b"\0\0\0\0"},
}
BAD_METADATA = {
    "cut-json": (errno.EIO, GOOD | {"zarr.json": GOOD["zarr.json"][:40]}),
    "not-an-object": (errno.EIO, GOOD | {"zarr.json": b"[]"}),
    "negative-shape": (errno.EIO, with_metadata(GOOD, shape=[-8, 8])),
    "zero-chunks": (errno.EIO, with_metadata(GOOD, **chunk_grid(0, 4))),
    "extension": (errno.EIO, with_metadata(GOOD, novelty={"name": "novelty"})),
    "codec": (errno.EIO, with_metadata(GOOD, codecs=[LITTLE_ENDIAN, {"name": "squash"}])),
    "vast-chunks": (errno.EFBIG, with_metadata(GOOD, **chunk_grid(1 << 24, 1 << 24))),
    "vast-rank": (errno.EFBIG, with_metadata(GOOD, shape=[1] * 999, **chunk_grid(*[1] * 999))),
    "vast-shape": (errno.EFBIG, with_metadata(GOOD, shape=[1 << 40, 1 << 40])),
}


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    module_gcs.put("notes.txt", b"text")
    module_gcs.put_all(GOOD, "good")
    for name, objects in BAD_CHUNKS.items():
        module_gcs.put_all(objects, name)
    for name, (_, objects) in BAD_METADATA.items():
        module_gcs.put_all(objects, name)
    (module_gcs.root / "vast-json").mkdir()
    with open(module_gcs.root / "vast-json/zarr.json", "wb") as sparse:
        sparse.truncate(8 << 30)
    return module_mount(module_gcs, "--ttl", "1")


@pytest.mark.parametrize("name", BAD_CHUNKS)
def test_a_damaged_chunk_fails_the_reads_that_touch_it_and_no_others(mnt, name):
    inside = mnt / f"{name}@"
    with raises_errno(errno.EIO):
        (inside / "data.npy").read_bytes()
    with pytest.raises((OSError, ValueError)):
        np.load(inside / "data.npy")
    with raises_errno(errno.EIO):
        np.fromfile(inside / "data.raw", "uint16")
    assert_holds(inside / "slice=:4", VALUES[:4])


@pytest.mark.parametrize("name", BAD_METADATA)
def test_bad_metadata(mnt, name):
    number, objects = BAD_METADATA[name]
    with raises_errno(number):
        (mnt / f"{name}@/data.raw").read_bytes()
    assert (mnt / name / "zarr.json").read_bytes() == objects["zarr.json"]


def test_oversized_metadata_is_refused_without_fetching_it(mnt, module_gcs):
    module_gcs.stats()
    with raises_errno(errno.EFBIG):
        os.listdir(mnt / "vast-json@")
    assert module_gcs.stats()["bytes"] < 256 << 20


def test_fromfile_raises_for_damage_in_mid_file_until_it_is_mended(mnt, module_gcs):
    objects = zarr_objects(LARGE, (4, 512, 512))
    module_gcs.put_all(objects | {"c/3/0/1": b"junk"}, "large")
    path = mnt / "large@/data.raw"
    wait_for(path.exists, "the new array")
    for _ in range(2):
        with raises_errno(errno.EIO):
            np.fromfile(path, LARGE.dtype)
    assert "large/c/3/0/1" in mnt.why(path)
    assert np.array_equal(np.fromfile(path, LARGE.dtype, 1000), LARGE.ravel()[:1000])

    module_gcs.put("large/c/3/0/1", objects["c/3/0/1"])
    assert eventually_read(path) == LARGE.tobytes()
    mnt.why(path, status=0)


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent.txt", ["absent.txt"]),
        ("notes.txt@", ["notes.txt", "format"]),
        ("good@/slice=99/data.npy", ["99", "8"]),
        ("good@/cast=float99", ["float99"]),
        ("codec@/data.npy", ["codec/zarr.json", "squash"]),
        ("junk@/data.raw", ["junk/c/1/0", "zstd"]),
    ],
)
def test_why_names_the_object_and_the_cause(mnt, path, words):
    said = mnt.why(path).replace(str(mnt), "")
    assert all(word in said for word in words), said


@pytest.mark.parametrize("path", ["notes.txt", "good@/slice=0/data.npy"])
def test_why_exits_0_if_nothing_is_wrong(mnt, path):
    assert mnt.why(path, status=0).strip()


def test_why_takes_a_relative_path(mnt, arrayfs):
    result = arrayfs("why", "../junk@/data.raw", cwd=mnt / "good", check=False)
    assert result.returncode == 1
    assert "junk/c/1/0" in result.stdout + result.stderr


def test_a_failure_is_logged_and_listed_for_the_mount_point(mnt):
    with raises_errno(errno.EIO):
        (mnt / "cut@/data.npy").read_bytes()
    assert "cut/c/1/0" in mnt.why("cut@/data.npy")
    assert "cut/c/1/0" in mnt.why(status=None)
    assert "cut/c/1/0" in mnt.log()


def test_why_outside_any_mount_says_so(arrayfs, tmp_path):
    result = arrayfs("why", tmp_path / "absent", check=False)
    assert result.returncode != 0
    assert "mount" in (result.stdout + result.stderr).replace(str(tmp_path), "")
    assert "Traceback" not in result.stderr


def test_damage_that_only_the_kernel_read_ahead_into_is_no_failure(local, mount):
    values = ramp((20, 1024, 512))
    local.put_all(zarr_objects(values, (10, 1024, 512)) | {"c/1/0/0": b"damaged"}, "half")
    mnt = mount(local)
    path = mnt / "half@/data.raw"
    for _ in range(2):
        with open(path, "rb", buffering=0) as file:
            assert b"".join(file.read(1 << 16) for _ in range(160)) == values[:10].tobytes()
    mnt.why(path, status=0)


@pytest.mark.parametrize("flags", [(), ("--allow-writes",)])
def test_close_fails_after_a_failed_read_unless_that_was_made_good(gcs, mount, flags):
    data = LARGE.tobytes()
    gcs.put("plain.bin", data)
    path = mount(gcs, "--timeout", "1", *flags) / "plain.bin"
    failed, retried = os.open(path, os.O_RDONLY), os.open(path, os.O_RDONLY)
    offset = len(data) // 2
    with gcs.faults(stall=True):
        for descriptor in failed, retried:
            with raises_errno(errno.ETIMEDOUT):
                os.pread(descriptor, 10, offset)

    def is_readable():
        with suppress(OSError):
            return os.pread(retried, 10, offset) == data[offset : offset + 10]

    wait_for(is_readable, "the store to answer")
    os.close(retried)
    with raises_errno(errno.ETIMEDOUT):
        os.close(failed)


def test_close_fails_after_a_failed_read_of_a_file_that_is_open_for_writing(local, mount):
    local.put_all(zarr_objects(LARGE, (4, 512, 512)) | {"c/3/0/1": b"junk"}, "large")
    path = mount(local, "--allow-writes") / "large@/data.raw"
    with raises_errno(errno.EIO), open(path, "r+b") as file:
        np.fromfile(file, LARGE.dtype)
