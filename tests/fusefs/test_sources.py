"""Every kind of source gives the same files and arrays."""

import errno
import gzip
import os

import pytest

from tests.support.mounts import open_while_changing, raises_errno
from tests.support.samples import assert_holds, noise, ramp, zarr_group_objects, zarr_objects

VALUES = ramp((20, 30))
VALUES[:5, :10] = 0  # zarr-python leaves this chunk out.
LARGE = noise((9 << 20) + 1)
ODD = "a b+c%20é#?.txt"
FILES = {"notes.txt": b"hello\n", "empty": b"", f"folder/{ODD}": b"odd", "folder/large": LARGE}


def fill(bucket, under=""):
    bucket.put_all(FILES, under)
    arrays = {
        "v2": zarr_objects(VALUES, (5, 10), zarr_format=2),
        "sharded": zarr_objects(VALUES, (5, 10), shards=(10, 30)),
        "group": zarr_group_objects({"member": VALUES}),
    }
    for name, objects in arrays.items():
        bucket.put_all(objects, f"{under}/{name}".lstrip("/"))


def assert_reads(mnt):
    with open(mnt / "folder/large", "rb") as file:
        assert os.pread(file.fileno(), 100, 8_500_000) == LARGE[8_500_000:8_500_100]
    for key, data in FILES.items():
        assert (mnt / key).stat().st_size == len(data)
        assert (mnt / key).read_bytes() == data
    for inside in "v2@", "sharded@", "group@/member":
        assert_holds(mnt / inside / "slice=6:12,15", VALUES[6:12, 15])
        assert_holds(mnt / inside, VALUES)
    with raises_errno(errno.ENOENT):
        (mnt / "absent").read_bytes()


def assert_lists(mnt):
    assert sorted(os.listdir(mnt)) == ["empty", "folder", "group", "notes.txt", "sharded", "v2"]
    assert sorted(os.listdir(mnt / "folder")) == [ODD, "large"]


@pytest.mark.parametrize("kind", ["local", "emulator"])
def test_a_source(request, mount, kind):
    bucket = request.getfixturevalue(kind)
    fill(bucket)
    mnt = mount(bucket)
    assert_reads(mnt)
    assert_lists(mnt)


def test_gcs_under_a_prefix_with_the_endpoint_from_the_environment(gcs, mount):
    fill(gcs, "some/prefix")
    gcs.put_all({"some/prefix-not/file": b"", "outside": b""})
    mnt = mount(f"{gcs.source}/some/prefix", "--anonymous", env={"STORAGE_EMULATOR_HOST": gcs.url})
    assert_reads(mnt)
    assert_lists(mnt)


def test_gcs_with_a_service_account(gcs, mount):
    fill(gcs)
    key = gcs.require_token()
    mnt = mount(gcs.source, "--endpoint", gcs.url, "--credentials", key)
    assert_reads(mnt)
    assert 1 <= gcs.stats()["tokens"] <= 2


def test_s3_under_a_prefix_with_the_endpoint_from_the_environment(s3, mount):
    fill(s3, "prefix")
    s3.put_all({"prefix/folder/": b"", "prefix/folder//unusable": b"", "outside": b""})
    mnt = mount(f"{s3.source}/prefix/", env=s3.env | {"AWS_ENDPOINT_URL": s3.url})
    assert_reads(mnt)
    assert_lists(mnt)


def test_s3_keeps_versions_apart_and_stored_bytes_as_they_are(s3, mount):
    stored = gzip.compress(b"text" * 999)
    s3.put("encoded", stored, encoding="gzip")
    s3.put("file", b"o" * len(LARGE))
    mnt = mount(s3, "--ttl", "0")
    assert (mnt / "encoded").read_bytes() == stored
    with open_while_changing(mnt / "file") as file:
        assert file.read(3) == b"ooo"
        s3.put("file", b"n" * len(LARGE))
        try:
            assert os.pread(file.fileno(), 3, len(LARGE) - 3) == b"ooo"
        except OSError as error:
            assert error.errno == errno.ESTALE
    assert (mnt / "file").read_bytes() == b"n" * len(LARGE)


def test_no_such_s3_bucket(s3, mount):
    message = mount.refused("s3://misspelt", *s3.flags, env=s3.env)
    assert "misspelt" in message
    assert "no such bucket" in message.lower() or "does not exist" in message


def test_http_reads_known_names_and_does_not_pretend_to_list(plain_http, mount):
    fill(plain_http, "data")
    mnt = mount(f"{plain_http.url}/data")
    assert_reads(mnt)
    with pytest.raises(OSError):
        os.listdir(mnt)


def test_a_file_url_has_true_times(local, mount):
    local.put("with space/file", b"text")
    os.utime(local.root / "with space/file", ns=(0, 1_600_000_000_123_456_000))
    mnt = mount((local.root / "with space").as_uri())
    assert (mnt / "file").read_bytes() == b"text"
    assert (mnt / "file").stat().st_mtime == pytest.approx(1_600_000_000.123456, abs=1e-3, rel=0)
