"""A file behind an `@` can be entered too."""

import io
import json
import os
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import trio

import arrayfs
from arrayfs.core.base.errors import Changed, Damaged, NotFound, TooLarge
from arrayfs.core.base.limits import MiB
from tests.core.formats.stores import CountingBackend
from tests.support.inprocess import open_paths
from tests.support.samples import noise, ramp, zarr_objects

VALUES = ramp((6, 5), "uint16")
assert_equal = np.testing.assert_array_equal


def npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def members():
    sharded = zarr_objects(VALUES, (2, 5), shards=(6, 5))
    return {
        "b.npy": npy(VALUES),
        "x=1.npy": npy(VALUES),
        "notes": b"text",
        "deep/m.safetensors": safetensors.numpy.save({"w": VALUES}),
        "inner.zip": zipped({"c.npy": npy(VALUES)}, zipfile.ZIP_DEFLATED),
        "it.view.json": json.dumps({"path": "b.npy"}).encode(),
        **{f"v.zarr/{name}": data for name, data in sharded.items()},
    }


PATHS = [
    "a.zip@/b.npy@",
    "a.zip@/x%3D1.npy@",
    "a.zip@/deep/m.safetensors@/w",
    "a.zip@/inner.zip@/c.npy@",
    "a.zip@/v.zarr@",
    "a.zip@/v.zarr/@",
    "a.zip@/it.view.json@",
    "a.zip@/b.npy@/data.npy@/data.safetensors@/data",
]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("path", PATHS)
async def test_it_means_the_same_in_the_tree_a_saved_view_and_python(tmp_path, path, method):
    (tmp_path / "a.zip").write_bytes(zipped(members(), method))
    (tmp_path / "it.view.json").write_text(json.dumps({"stack": [path, path]}))
    async with open_paths(tmp_path) as paths:
        assert_equal(await paths.load(f"{path}/slice=1:"), VALUES[1:], strict=True)
        assert_equal(await paths.load("it.view.json@"), [VALUES, VALUES])
    read = await trio.to_thread.run_sync(lambda: arrayfs.open(tmp_path / path)[1:].read())
    assert_equal(read, VALUES[1:], strict=True)


def test_through_a_mount_and_the_command_line(local, mount, arrayfs):
    local.put("a.zip", zipped(members()))
    mnt = mount(local)
    assert sorted(os.listdir(mnt / "a.zip@/deep")) == ["info.json", "m.safetensors"]
    for path in PATHS:
        assert_equal(np.load(mnt / path / "data.npy"), VALUES, strict=True)
    described = json.loads(arrayfs("info", f"{local.source}/a.zip@/b.npy").stdout)
    assert described["shape"] == [6, 5]


def test_a_value_of_a_record(tmp_path):
    with arrayfs.DatasetWriter(tmp_path / "d", {"pose": "array"}) as writer:
        writer.append({"pose": VALUES})
    assert_equal(arrayfs.open(tmp_path / "d@/records/0/pose.npy@/slice=2").read(), VALUES[2])


async def test_a_stored_member_is_read_by_range():
    big = np.frombuffer(noise(16 * MiB), "u1").reshape(4096, 4096)
    backend = CountingBackend({"a.zip": zipped({"b.npy": npy(big)})})
    async with open_paths(backend) as paths:
        assert_equal(await paths.load("a.zip@/b.npy@/slice=2000:2010"), big[2000:2010])
        assert backend.fetched() < MiB
        file = (await paths.node("a.zip@/b.npy@/data.raw")).file()
        backend.put("a.zip", zipped({"b.npy": npy(big[::-1])}))
        with pytest.raises(Changed):
            await file.read(3 * MiB, 100)


@pytest.mark.parametrize("path", ["v@/data.npy@/data.npy@", "v.zip@/@"])
async def test_readers_that_fill_the_memory_do_not_wait_for_each_other_for_ever(path):
    values = np.frombuffer(noise(24 * MiB), "u1").reshape(12, -1)
    objects = zarr_objects(values, (1, 2 * MiB))
    stored = {"v.zip": zipped(objects)} | {f"v/{name}": data for name, data in objects.items()}
    async with open_paths(stored, memory=16 * MiB) as paths:

        async def read(row):
            assert await paths.read(f"{path}/slice={row}/data.raw") == values[row].tobytes()

        async with trio.open_nursery() as nursery:
            for row in range(12):
                nursery.start_soon(read, row)


@pytest.mark.parametrize(
    ("path", "error", "cause"),
    [
        ("a.zip@/notes@", NotFound, "notes: not of any format"),
        ("a.zip@/gone@", NotFound, "gone: no such file"),
        ("a.zip@/deep/m.safetensors@/w@", NotFound, "leave the @ out"),
        ("a.zip@/cut.npy@", Damaged, "cut.npy.*truncated"),
        ("a.zip@/out.view.json@", Damaged, r"nothing called '\.\.'"),
        ("a.zip@/loop.view.json@", Damaged, "cycle"),
        ("a.zip@/b.npy@" + "/data.npy@" * 8, TooLarge, "nested past the limit of 8"),
        ("cut.zip@", Damaged, "zip directory is damaged"),
    ],
)
async def test_what_cannot_be_entered_is_named(path, error, cause):
    odd = {
        "cut.npy": npy(VALUES)[:-1],
        "out.view.json": b'{"path": "../b.npy"}',
        "loop.view.json": b'{"path": "loop.view.json"}',
    }
    archive = zipped(members() | odd)
    async with open_paths(
        {"a.zip": archive, "cut.zip": archive[:200], "b.npy": npy(VALUES)}
    ) as paths:
        with pytest.raises(error, match=cause):
            await paths.node(path)
