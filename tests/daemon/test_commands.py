"""The commands that need no mount, and the demo."""

import io
import json
import os
import subprocess
from importlib.metadata import version

import numpy as np
import pytest
import zarr

from tests.support.mounts import ARRAYFS, PATIENCE, is_mounted
from tests.support.samples import noise, ramp, zarr_objects

VALUES = ramp((6, 7))
COMMANDS = ["mount", "unmount", "why", "ls", "info", "cat", "demo"]


@pytest.fixture(scope="module")
def on_gcs(module_gcs, arrayfs, tmp_path_factory):
    """Runs a command on a path in the bucket, where pyfuse3 cannot be imported."""
    module_gcs.put("large.bin", noise(9 << 20))
    module_gcs.put_all(zarr_objects(VALUES, (4, 4)), "vol.zarr")
    module_gcs.put_all(zarr_objects(VALUES, (4, 4)) | {"c/1/1": b"junk"}, "bad.zarr")
    shadow = tmp_path_factory.mktemp("without-fuse")
    (shadow / "pyfuse3.py").write_text("raise ImportError('no FUSE here')")

    def call(command, path, **options):
        target, env = f"{module_gcs.source}/{path}", {"PYTHONPATH": str(shadow)}
        return arrayfs(command, target, *module_gcs.flags, env=env, **options)

    return call


def test_ls(on_gcs):
    names = [name.rstrip("/") for name in on_gcs("ls", "").stdout.split()]
    assert names == ["bad.zarr", "large.bin", "vol.zarr"]
    assert on_gcs("ls", "vol.zarr@").stdout.split() == ["data.npy", "data.raw", "info.json"]


def test_info(on_gcs):
    found = json.loads(on_gcs("info", "vol.zarr@/slice=1:3/cast=float32").stdout)
    assert (found["kind"], found["shape"], found["dtype"]) == ("array", [2, 7], "float32")


def test_cat(on_gcs):
    assert on_gcs("cat", "large.bin", text=False).stdout == noise(9 << 20)
    npy = on_gcs("cat", "vol.zarr@/slice=::2/data.npy", text=False).stdout
    np.testing.assert_array_equal(np.load(io.BytesIO(npy)), VALUES[::2], strict=True)


@pytest.mark.parametrize(
    ("command", "path", "word"),
    [
        ("ls", "absent", "absent"),
        ("info", "vol.zarr@/cast=float99", "float99"),
        ("cat", "bad.zarr@/data.raw", "bad.zarr/c/1/1"),
    ],
)
def test_a_failure_is_a_sentence(on_gcs, command, path, word):
    result = on_gcs(command, path, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert word in result.stderr
    assert "Traceback" not in result.stderr


def test_a_relative_local_path(local, arrayfs):
    local.put_all(zarr_objects(VALUES, (4, 4)), "vol.zarr")
    result = arrayfs("cat", "vol.zarr@/slice=2/data.raw", cwd=local.root, text=False)
    assert result.stdout == VALUES[2].tobytes()


def test_cat_into_a_closed_pipe_ends_quietly(local):
    local.put("large", noise(9 << 20))
    command = ["timeout", str(PATIENCE), ARRAYFS, "cat", local.root / "large"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(10) == noise(9 << 20)[:10]
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode != 124


def test_version(arrayfs):
    assert version("arrayfs") in arrayfs("--version").stdout


def test_help_lists_the_commands_and_has_examples(arrayfs):
    text = arrayfs("--help").stdout
    assert set(COMMANDS) <= set(text.split())
    assert "arrayfs mount gs://" in text


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_an_example(arrayfs, command):
    text = arrayfs(command, "--help").stdout
    assert f"arrayfs {command}" in text.partition("\n")[2]


def test_demo(mount, arrayfs, tmp_path):
    mnt = mount.expect(tmp_path / "demo/mnt")
    mnt.start("demo", tmp_path / "demo")
    assert "@" in mnt.result.stdout
    assert f"arrayfs unmount {mnt}" in mnt.result.stdout
    bucket = tmp_path / "demo/bucket"
    assert sorted(os.listdir(mnt)) == sorted(os.listdir(bucket))
    arrays = [
        file.parent.relative_to(bucket)
        for file in [*bucket.rglob("zarr.json"), *bucket.rglob(".zarray")]
        if "shape" in json.loads(file.read_text())
    ]
    assert arrays
    # The sample is real zarr, not merely something that arrayfs reads.
    for array in arrays:
        expected = zarr.open_array(bucket / array, mode="r")[...]
        np.testing.assert_array_equal(np.load(mnt / f"{array}@/data.npy"), expected)
    arrayfs("unmount", mnt)
    assert not is_mounted(mnt)
