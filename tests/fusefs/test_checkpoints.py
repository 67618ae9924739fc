"""Checkpoints through the kernel, with the requests that they cost."""

import errno
import hashlib
import io

import bintensors.numpy
import numpy as np
import pytest
import safetensors.numpy

from tests.core.formats.checkpoints.test_flat import LFS, assert_same
from tests.support.mounts import arrayfs, raises_errno

RANDOM = np.random.default_rng(0)
MODEL = {f"w{n}": RANDOM.random((1024, 1024), np.float32) for n in range(5)}
MANY = {f"model.layers.{n}.weight": np.full(64, n, np.float32) for n in range(10_000)}


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    for name, model in {"one": MODEL, "all": MODEL, "many": MANY}.items():
        safetensors.numpy.save_file(model, module_gcs.root / f"{name}.safetensors")
    module_gcs.put("pointer.safetensors", LFS)
    module_gcs.put("small/model.safetensors", safetensors.numpy.save({"w": np.ones(3)}))
    module_gcs.put("real@/w.safetensors", safetensors.numpy.save({"w": np.ones(3)}))
    return module_mount(module_gcs)


def test_one_tensor_fetches_little_more_than_itself(mnt, module_gcs):
    module_gcs.stats()
    loaded = np.load(io.BytesIO((mnt / "one.safetensors@/w2/data.npy").read_bytes()))
    np.testing.assert_array_equal(loaded, MODEL["w2"])
    assert loaded.nbytes <= module_gcs.stats()["bytes"] < 1.1 * loaded.nbytes


def test_ten_thousand_tensors_are_listed_and_converted_in_few_requests(mnt, module_gcs):
    module_gcs.log()
    assert {path.name for path in (mnt / "many.safetensors@").iterdir()} == {*MANY, "info.json"}
    assert module_gcs.reads().total() <= 3
    converted = (mnt / "many.safetensors@/data.safetensors").read_bytes()
    assert module_gcs.reads().total() <= 40
    assert converted == (module_gcs.root / "many.safetensors").read_bytes()


@pytest.mark.parametrize(("name", "library"), [("safetensors", safetensors), ("bt", bintensors)])
def test_the_real_libraries_map_a_conversion(mnt, name, library):
    loaded = library.numpy.load_file(str(mnt / f"all.safetensors@/cast=float16/data.{name}"))
    assert_same(loaded, {key: array.astype("float16") for key, array in MODEL.items()})


def test_damage_is_eio_with_its_cause(mnt):
    path = mnt / "pointer.safetensors@/info.json"
    with raises_errno(errno.EIO):
        path.read_bytes()
    assert "Git LFS pointer" in mnt.why(path)


def test_info_and_verify_take_paths_in_a_mount(mnt):
    assert "safetensors checkpoint" in arrayfs("info", mnt / "small/model.safetensors").stdout
    digest = hashlib.sha256(np.ones(3)).hexdigest()
    for path in ("small@/select=w", "real@/w.safetensors"):
        assert f"{digest}  w\n" in arrayfs("verify", mnt / path).stdout
    assert "Git LFS" in arrayfs("verify", mnt / "pointer.safetensors", check=False).stdout
