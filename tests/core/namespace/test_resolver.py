"""An `@` means the same in a mount's tree, in a saved view and in Python."""

import json

import pytest
import trio

import arrayfs
from arrayfs.core.base.errors import NotFound
from tests.core.formats.checkpoints.helpers import FIXTURES, objects_in
from tests.support.inprocess import open_paths
from tests.support.samples import ramp, zarr_objects


def stored():
    objects = objects_in(FIXTURES / "tensorflow/run") | {"notes": b"text"}
    for name, size in {"a": 2, "a@": 3, "b@": 4}.items():
        objects |= {f"{name}/{k}": v for k, v in zarr_objects(ramp((size,)), (2,)).items()}
    return objects


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("entering")
    for key, data in stored().items():
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(data)
    return root


async def shapes(folder, path):
    saved = {"it.view.json": json.dumps({"path": path}).encode()}
    async with open_paths(stored() | saved) as paths:
        found = [tuple((await paths.info(each))["shape"]) for each in (path, "it.view.json@")]
    return [*found, await trio.to_thread.run_sync(lambda: arrayfs.open(folder / path).shape)]


@pytest.mark.parametrize(("path", "size"), [("a@@", 2), ("b@@", 4), ("b@@/slice=1:", 3)])
async def test_a_real_name_that_ends_in_one_is_stepped_over(folder, path, size):
    assert await shapes(folder, path) == [(size,)] * 3


async def test_a_checkpoint_is_entered_by_its_prefix(folder):
    async with open_paths(stored()) as paths:
        tensor = next(iter((await paths.info("ckpt-1.index@"))["tensors"].values()))
    assert await shapes(folder, f"ckpt-1@/{tensor['path']}") == [tuple(tensor["shape"])] * 3


@pytest.mark.parametrize(
    ("path", "cause"), [("notes@", "notes: not of any format"), ("gone@", "gone: no such file")]
)
async def test_what_has_no_inside_is_named(folder, path, cause):
    async with open_paths(stored()) as paths:
        with pytest.raises(NotFound, match=cause):
            await paths.node(path)
    with pytest.raises(NotFound, match=cause):
        await trio.to_thread.run_sync(arrayfs.open, folder / path)
