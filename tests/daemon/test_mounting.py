"""Starting and ending a mount, its options, and the causes given when it cannot start."""

import errno
import os
import re
import signal
import stat
from pathlib import Path

import pytest

from tests.support.environment import refusing_address
from tests.support.mounts import is_mounted, mount_options, raises_errno, run, wait_for
from tests.support.samples import ramp, zarr_objects


@pytest.fixture
def source(local):
    local.put("folder/file", b"text")
    return local


def assert_ends(mnt):
    wait_for(lambda: not mnt.is_running(), "the process to end")
    assert not is_mounted(mnt)
    assert os.listdir(mnt) == []


@pytest.mark.parametrize("way", ["arrayfs unmount", "umount", "fusermount3 -u"])
def test_unmounting_ends_the_process(source, mount, arrayfs, way):
    mnt = mount(source)
    assert (mnt / "folder/file").read_bytes() == b"text"
    if way == "arrayfs unmount":
        arrayfs("unmount", mnt)
    else:
        run(*way.split(), mnt)
    assert not is_mounted(mnt)
    assert_ends(mnt)


def test_relative_paths_and_mounting_again(source, mount, arrayfs, tmp_path, monkeypatch):
    at = tmp_path / "mount point, odd"
    at.mkdir()
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        mnt = mount.expect(at)
        mnt.start("mount", os.path.relpath(source.root), at.name)
        assert (mnt / "folder/file").read_bytes() == b"text"
        arrayfs("unmount", at.name)
        assert not is_mounted(mnt)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_the_foreground_logs_to_stderr_and_unmounts_on_a_signal(source, mount, number):
    source.put("broken/zarr.json", b"{")
    mnt = mount(source, "--foreground")
    with raises_errno(errno.EIO):
        os.listdir(mnt / "broken@")
    assert "broken/zarr.json" in mnt.log()
    mnt.process.send_signal(number)
    assert_ends(mnt)
    assert "KeyboardInterrupt" not in mnt.log()


def test_unmount_refuses_what_is_not_mounted(arrayfs, tmp_path):
    result = arrayfs("unmount", tmp_path, check=False)
    assert result.returncode != 0
    assert str(tmp_path) in result.stderr


def test_flags_are_also_mount_options(gcs, mount):
    gcs.put("file", b"old")
    gcs.put_all(zarr_objects(ramp((2,)), (2,)), "array")
    uid, gid = os.getuid(), 4321
    options = f"rw,anonymous,endpoint={gcs.url},memory=64M,ttl=0,list_views"
    mnt = mount(gcs.source, "-o", options, "-o", f"uid={uid},gid={gid},umask=027,suid,dev")
    assert (mnt / "file").read_bytes() == b"old"
    gcs.put("file", b"new")
    assert (mnt / "file").read_bytes() == b"new"
    assert "array@" in os.listdir(mnt)
    for path in "file", "array", "array@/data.raw":
        found = (mnt / path).stat()
        assert (found.st_uid, found.st_gid) == (uid, gid)
        assert stat.S_IMODE(found.st_mode) & 0o467 == 0o440
    assert {"nosuid", "nodev"} <= mount_options(mnt)
    with raises_errno(errno.EROFS):
        (mnt / "file").open("wb")


def test_allow_other(source, mount, tmp_path):
    config = Path("/etc/fuse.conf")
    permitted = config.exists() and re.search(r"(?m)^\s*user_allow_other", config.read_text())
    if os.geteuid() and not permitted:
        assert "user_allow_other" in mount.refused(source, "--allow-other")
        return
    (tmp_path / "outside").write_bytes(b"private")
    (source.root / "link").symlink_to(tmp_path / "outside")
    mnt = mount(source, "--allow-other")
    assert {"allow_other", "default_permissions"} <= mount_options(mnt)
    assert (mnt / "folder/file").read_bytes() == b"text"
    with raises_errno(errno.ENOENT, errno.EACCES):
        (mnt / "link").read_bytes()


def assert_says(message, pattern):
    assert re.search(pattern, message, re.IGNORECASE), message


def test_no_such_gcs_bucket(gcs, mount):
    message = mount.refused("gs://misspelt", *gcs.flags)
    assert_says(message, "misspelt")
    assert_says(message, "no such bucket|does not exist")


def test_no_permission(gcs, mount):
    gcs.set(status=403)
    assert_says(mount.refused(gcs), "permission|denied|forbidden|refused")


def test_no_credentials(gcs, mount):
    gcs.set(token="unobtainable")
    assert_says(mount.refused(gcs.source, "--endpoint", gcs.url), "credentials")


def test_a_bad_credentials_file(gcs, mount, tmp_path):
    (tmp_path / "key.json").write_text("{")
    flags = "--endpoint", gcs.url, "--credentials", tmp_path / "key.json"
    assert_says(mount.refused(gcs.source, *flags), r"key\.json")


def test_anonymous_looks_for_no_credentials(gcs, mount):
    env = {"GOOGLE_APPLICATION_CREDENTIALS": str(gcs.require_token())}
    assert_says(mount.refused(gcs, env=env), "401|anonymous")
    assert gcs.stats()["tokens"] == 0


def test_a_store_that_cannot_be_reached(mount):
    with refusing_address() as address:
        flags = "--anonymous", "--endpoint", f"http://{address}", "--timeout", "0.5"
        assert_says(mount.refused("gs://bucket", *flags), "connect|refused")


def test_a_mount_point_inside_a_local_source(source, mount, tmp_path):
    (source.root / "mnt").mkdir()
    (tmp_path / "link").symlink_to(source.root)
    message = mount.refused(tmp_path / "link", at=source.root / "mnt")
    assert_says(message.replace(str(tmp_path), ""), "inside")


def test_absent_folders(source, mount, tmp_path):
    assert_says(mount.refused(tmp_path / "no-source"), "no-source")
    assert_says(mount.refused(source, at=tmp_path / "no-parent/mnt"), "no-parent")


def test_fuse_missing(source, mount, tmp_path):
    (tmp_path / "pyfuse3.py").write_text("raise ImportError('libfuse3.so.3: cannot open')")
    assert_says(mount.refused(source, env={"PYTHONPATH": str(tmp_path)}), "fuse")


@pytest.mark.parametrize(
    ("flags", "word"),
    [(["--memory", "lots"], "lots"), (["--ttl", "-1"], "ttl"), (["-o", "novelty"], "novelty")],
)
def test_a_bad_option_is_named(source, mount, flags, word):
    assert_says(mount.refused(source, *flags), word)
