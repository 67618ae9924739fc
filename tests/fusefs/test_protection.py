"""A mount destroys nothing through a link, keeps what describes an object, and honours modes."""

import errno
import gzip
import json
import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.core.stores.folder_moves import move_objects
from arrayfs.daemon import mounts
from arrayfs.daemon.control import client
from tests.support.mounts import raises_errno, run

STRANGER = 61234
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")


@pytest.fixture
def open_folder():
    """A mount point that others can reach, which pytest's folders are not."""
    yield (folder := Path(tempfile.mkdtemp()))
    folder.rmdir()


def shell(mounted, script):
    return run("bash", "-ec", script, cwd=mounted.path).stdout


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def stranger_reads(mounted, name):
    command = "cat", name
    options = {"user": STRANGER, "group": STRANGER, "extra_groups": [], "cwd": mounted.path}
    return run(*command, check=False, text=False, **options).returncode == 0


def make_array(path):
    zarr.create_array(path, data=np.arange(1, 5, dtype="u1"), chunks=(2,), compressors=None)


def test_removing_acts_on_links(local, mount, tmp_path):
    make_array(tmp_path / "a.zarr")
    local.put("v3/file", b"kept")
    local.put("run/log", b"")
    for name, target in {"out": tmp_path, "in": "../v3", "gone": "nothing"}.items():
        (local.root / "run" / name).symlink_to(target)
    mounted = mount(local, "--allow-writes")
    assert np.load(mounted / "run/out/a.zarr@/data.npy").tolist() == [1, 2, 3, 4]
    shell(mounted, "echo new > run/out/new; mv run/out run/other; cat run/other/new run/in/file")
    (local.root / "run/file").symlink_to(os.path.relpath(tmp_path / "new", local.root / "run"))
    shell(mounted, "mkdir run/in2; mv run/file run/in2; rm -rf run")
    assert os.listdir(local.root) == ["v3"]
    assert sorted(os.listdir(tmp_path)) == ["a.zarr", "new"]
    assert (local.root / "v3/file").read_bytes() == b"kept"


def test_a_link_is_not_renamed_onto_its_target(local, mount):
    local.put("v3", b"kept")
    (local.root / "latest").symlink_to("v3")
    mounted = mount(local, "--allow-writes")
    with raises_errno(errno.EINVAL):
        os.rename(mounted / "latest", mounted / "v3")
    shell(mounted, "mv latest best")
    assert os.readlink(local.root / "best") == "v3"
    assert (mounted / "best").read_bytes() == b"kept"


def test_renames_and_overwrites_keep_what_describes_an_object(s3, mount):
    labels = {
        "ContentEncoding": "gzip",
        "ContentType": "text/csv",
        "StorageClass": "STANDARD_IA",
        "ServerSideEncryption": "aws:kms",
        "SSEKMSKeyId": "key",
    }
    body, where = gzip.compress(b"1"), {"Bucket": s3.bucket}
    s3.client.put_object(Key="a/c/0", Body=body, Metadata={"by": "me"}, **where, **labels)
    mounted = mount(s3, "--allow-writes")
    os.rename(mounted / "a", mounted / "b")
    (mounted / "b/c/0").write_bytes(gzip.compress(b"2"))
    head = s3.client.head_object(Key="b/c/0", **where)
    assert ({name: head.get(name) for name in labels}, head["Metadata"]["by"]) == (labels, "me")
    (mounted / "b/c/0").write_bytes(b"not packed")
    assert "ContentEncoding" not in s3.client.head_object(Key="b/c/0", **where)
    shell(mounted, "sed -i s/not/un/ b/c/0")
    head = s3.client.head_object(Key="b/c/0", **where)
    assert (head["ContentType"], head["SSEKMSKeyId"]) == ("text/csv", "key")
    assert os.listdir(mounted) == ["b"]


def test_an_array_with_encoded_chunks_survives_mv(gcs, mount, tmp_path):
    make_array(tmp_path)
    gcs.put("a.zarr/zarr.json", (tmp_path / "zarr.json").read_bytes())
    for name in "c/0", "c/1":
        gcs.put(f"a.zarr/{name}", gzip.compress((tmp_path / name).read_bytes()), encoding="gzip")
    mounted = mount(gcs, "--allow-writes")
    shell(mounted, "mv a.zarr b.zarr; printf '\\x09' | dd of=b.zarr@/data.raw conv=notrunc")
    assert np.load(mounted / "b.zarr@/data.npy").tolist() == [9, 2, 3, 4]
    assert os.listdir(mounted) == ["b.zarr"]
    # The store keeps refusing, since a copy that is cancelled may reach it late.
    with gcs.faults(deny_writes=True):
        with raises_errno(errno.EACCES):
            os.rename(mounted / "b.zarr", mounted / "c.zarr")
        assert np.load(mounted / "b.zarr@/data.npy").tolist() == [9, 2, 3, 4]
        assert os.listdir(mounted) == ["b.zarr"]


async def test_metadata_is_copied_last_and_deleted_first():
    info, done = ObjectInfo(1, "1", 0), []
    objects = dict.fromkeys(["zarr.json", "x/0", "x/zarr.json"], info)

    async def apply(change):
        done.append(change.key)
        change.result = info

    await move_objects(objects, apply, "a/", "b/", ["zarr.json"])
    assert done[:3] == ["b/x/0", "b/x/zarr.json", "b/zarr.json"]
    assert done[3:] == ["a/zarr.json", "a/x/zarr.json", "a/x/0"]


def test_local_modes_are_kept(local, mount):
    for name, mode in {"secret": 0o600, "script": 0o775}.items():
        local.put(name, b"a")
        (local.root / name).chmod(mode)
    mounted = mount(local, "--allow-writes")
    shell(mounted, "sed -i s/a/b/ secret script; echo > late; chmod 640 late")
    shell(mounted, "mv $(mktemp -p .) temporary; umask 077; mkdir folder; echo > file")
    modes = {"secret": 0o600, "script": 0o775, "late": 0o640, "temporary": 0o600, "folder": 0o700}
    for name, mode in (modes | {"file": 0o600}).items():
        assert mode_of(local.root / name) == mode_of(mounted / name) == mode, name


def test_a_new_array_has_the_mode_of_its_folder(local, mount, tmp_path):
    np.save(source := tmp_path / "x.npy", np.arange(3))
    source.chmod(0o644)
    mounted = mount(local, "--allow-writes")
    shell(mounted, f"umask 022; mkdir a.zarr@; cp -p {source} a.zarr@/data.npy")
    shell(mounted, f"umask 077; mkdir b.zarr@; cp {source} b.zarr@/data.npy")
    assert (mode_of(local.root / "b.zarr"), mode_of(mounted / "b.zarr@/data.npy")) == (0o700, 0o600)


@as_root
@pytest.mark.parametrize("kind", ["local", "gcs"])
def test_modes_hold_behind_an_at_and_through_saved_views(kind, request, mount, tmp_path):
    bucket = request.getfixturevalue(kind)
    np.save(tmp_path / "s.npy", np.arange(3))
    make_array(tmp_path / "a.zarr")
    views = {"open": "open.npy@", "file": "s.npy@", "folder": "private/s.npy@"}
    for name, path in views.items():
        bucket.put(f"{name}.view.json", json.dumps({"path": path}).encode())
    if kind == "local":
        bucket.root.chmod(0o755)
    mounted = mount(bucket, "--allow-writes", "--allow-other", "--umask", "022")
    shell(
        mounted,
        f"umask 022; mkdir -m 700 private; cp -r {tmp_path}/* .; cp s.npy open.npy; "
        "cp s.npy private; cat s.npy@/data.raw; chmod 600 s.npy a.zarr/c/1",
    )
    for name in "open.npy", "open.npy@/data.raw", "open.view.json@/data.raw":
        assert stranger_reads(mounted, name), name
    insides = "s.npy", "a.zarr", "file.view.json", "folder.view.json"
    for name in "s.npy", "private/s.npy", *(f"{each}@/data.raw" for each in insides):
        assert (mounted / name).read_bytes()
        assert not stranger_reads(mounted, name), name


@as_root
def test_a_private_file_that_is_needed_only_later_is_not_served(local, mount):
    import safetensors.numpy

    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    for name, shard in shards.items():
        local.put(shard, safetensors.numpy.save({name: np.ones(2, "u1")}))
    local.put("model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    (local.root / shards["b"]).chmod(0o600)
    local.root.chmod(0o755)
    mounted = mount(local, "--allow-other", "--umask", "022")
    name = "model.safetensors.index.json@/b/data.raw"
    assert not stranger_reads(mounted, name)
    assert (mounted / name).read_bytes() == b"\1\1"
    assert not stranger_reads(mounted, name)


@as_root
def test_why_tells_others_nothing_of_a_private_folder(open_folder, local, mount):
    local.put("private/salaries.npy", b"damaged")
    local.put("all.view.json", json.dumps({"stack": "private/*.npy@"}).encode())
    local.put("open.npy", b"damaged")
    (local.root / "private").chmod(0o700)
    local.root.chmod(0o755)
    mounted = mount(local, "--allow-other", "--umask", "022", at=open_folder)
    for name in "private/salaries.npy@", "all.view.json@", "open.npy@":
        assert not os.path.exists(mounted / name)
    assert "salaries" in mounted.why("all.view.json@")
    target = mounts.containing(str(mounted.path))[0]

    def ask(command, *names):
        os.seteuid(STRANGER)
        try:
            return str(client.ask(target, {"command": command, "names": names}))
        finally:
            os.seteuid(0)

    for said in ask("why"), ask("status"):
        assert "open.npy" in said and "salaries" not in said
    assert "salaries" not in ask("why", "all.view.json@")
    for name in "salaries.npy", "nothing":
        assert "permission denied" in ask("why", "private", name)
