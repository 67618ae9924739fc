"""The array samples of the corpus through a mount, where the corpus is present."""

import errno
import hashlib
import io

import ml_dtypes  # noqa: F401  Lets NumPy parse names such as bfloat16.
import numpy as np
import pytest

from tests.support import corpus
from tests.support.mounts import raises_errno
from tests.support.samples import info

SAMPLES = corpus.samples("arrays/*", "public/*")


@pytest.fixture(scope="module")
def mnt(module_gcs, module_mount):
    for part in "arrays", "public", "damaged":
        (module_gcs.root / part).symlink_to(corpus.ROOT / part)
    return module_mount(module_gcs)


def stored_dtype(described):
    if isinstance(described, str):
        return np.dtype(described)
    return np.dtype([tuple(field) for field in described])


@corpus.each(SAMPLES)
def test_a_sample_reads_right(mnt, sample):
    for array in sample.expect["arrays"]:
        inside = mnt / sample.name / f"{array['path']}@"
        if "scale" in array:
            inside /= f"scale={array['scale']}"
        raw = (inside / "data.raw").read_bytes()
        if sample.expect.get("lossy"):
            expected = np.load(sample.path / "expected.npy").astype(int)
            np.testing.assert_allclose(np.load(inside / "data.npy"), expected, atol=2)
        else:
            assert hashlib.sha256(raw).hexdigest() == array["sha256"], array["path"]
        assert info(inside)["origin"] == array.get("origin", [0] * len(array["shape"]))
        assert info(inside)["shape"] == array["shape"]
        dtype = stored_dtype(array["dtype"])
        loaded = np.load(io.BytesIO((inside / "data.npy").read_bytes()))
        assert list(loaded.shape) == array["shape"]
        assert loaded.dtype == dtype or dtype.type.__module__ == "ml_dtypes"
        assert loaded.tobytes() == np.frombuffer(raw, dtype).astype(loaded.dtype).tobytes()


def is_group(sample):
    markers = ".zgroup", "zarr.json", "attributes.json"
    has_metadata = any((sample.path / "data" / name).exists() for name in markers)
    return has_metadata and sample.expect["arrays"][0]["path"] != "data"


@corpus.each([sample for sample in SAMPLES if is_group(sample)])
def test_walking_a_group_finds_its_arrays(mnt, sample):
    inside = mnt / sample.name / "data@"
    found = {
        f"data/{file.parent.relative_to(inside)}": hashlib.sha256(file.read_bytes()).hexdigest()
        for file in inside.rglob("data.raw")
    }
    assert found.items() >= {(array["path"], array["sha256"]) for array in sample.expect["arrays"]}


@corpus.each(corpus.samples("damaged/array-*"))
def test_a_damaged_sample_is_refused_with_its_cause(mnt, sample):
    path = mnt / sample.name / "data@/data.npy"
    with raises_errno(errno.EIO):
        path.read_bytes()
    said = mnt.why(path)
    assert sample.expect["refuse"] in said
    # The sample's own name often holds the word.
    assert sample.expect["cause"].lower() in said.replace(sample.name, "").lower()
