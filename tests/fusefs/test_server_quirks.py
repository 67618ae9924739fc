"""Replies that are easy to misread: Content-Encoding, and an ignored Range."""

import gzip
import os

import numpy as np
import pytest

from tests.support.samples import assert_holds, noise, ramp, zarr_objects

SMALL = gzip.compress(b"text " * 1000)
LARGE = gzip.compress(noise(9 << 20) + bytes(1 << 20), 1)
VALUES = ramp((20, 30))
ARRAYS = {
    "v2-raw": {"zarr_format": 2, "compressors": None},
    # Two layers of gzip, of which only the outer one is the transport's.
    "v2-gzip": {"zarr_format": 2, "compressors": {"id": "gzip", "level": 1}},
    "v3-raw": {"compressors": None},
    "v3-zstd": {},
    "v3-sharded": {"shards": (10, 30)},
}


@pytest.fixture(scope="module")
def bucket(module_gcs):
    module_gcs.put("small.txt", SMALL, encoding="gzip")
    module_gcs.put("large.bin", LARGE, encoding="gzip")
    module_gcs.put("unlabelled.gz", SMALL)
    module_gcs.put("whole.bin", LARGE)
    for name, options in ARRAYS.items():
        for key, data in zarr_objects(VALUES, (5, 10), **options).items():
            module_gcs.put(f"encoded/{name}/{key}", gzip.compress(data), encoding="gzip")
            module_gcs.put(f"whole/{name}/{key}", data)
    module_gcs.set(ignore_range=True, match="^whole")
    return module_gcs


@pytest.fixture(scope="module", params=["gs", "http"])
def mnt(request, bucket, module_mount):
    return module_mount(bucket if request.param == "gs" else bucket.http_source)


@pytest.mark.parametrize("name", ["small.txt", "large.bin", "unlabelled.gz", "whole.bin"])
def test_a_plain_file_has_its_stored_size_and_bytes(mnt, name):
    stored = LARGE if name.endswith(".bin") else SMALL
    assert (mnt / name).stat().st_size == len(stored)
    with open(mnt / name, "rb") as file:
        for offset in len(stored) - 10, len(stored) // 2:
            assert os.pread(file.fileno(), 1000, offset) == stored[offset : offset + 1000]
        assert file.read() == stored


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("quirk", ["encoded", "whole"])
def test_arrays_are_decoded(mnt, quirk, name):
    inside = mnt / quirk / f"{name}@"
    np.testing.assert_array_equal(np.load(inside / "slice=7:9,12:14/data.npy"), VALUES[7:9, 12:14])
    assert_holds(inside, VALUES)
