"""Test data, with zarr stores written by zarr-python and TensorStore as {key: bytes}."""

import json
import math

import numpy as np


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def ramp(shape, dtype="uint16"):
    """Values that show a misplaced element: the period is prime, and none is the fill value 0."""
    period = 113 if np.dtype(dtype).itemsize == 1 else 32749
    return np.resize(np.arange(1, period + 1).astype(dtype), math.prod(shape)).reshape(shape)


def _collect(stored):
    return {key: buffer.to_bytes() for key, buffer in stored.items()}


def zarr_objects(values, chunks, **options):
    """An array by zarr-python. Options are those of `zarr.create_array`."""
    import zarr

    stored = {}
    array = zarr.create_array(
        stored, shape=values.shape, dtype=values.dtype, chunks=chunks, **options
    )
    array[...] = values
    return _collect(stored)


def zarr_group_objects(members, **options):
    """A group by zarr-python, from {path: values}. Options are those of `zarr.create_group`."""
    import zarr

    stored = {}
    group = zarr.create_group(stored, **options)
    for path, values in members.items():
        group.create_array(path, data=values)
    return _collect(stored)


def tensorstore_objects(values, driver, metadata, at=..., shape=None):
    """An array by TensorStore, of which only the region `at` is written."""
    import tensorstore as ts

    spec = {"driver": driver, "kvstore": "memory://", "metadata": metadata}
    array = ts.open(spec, create=True, dtype=values.dtype, shape=shape or values.shape).result()
    array[at] = values
    return {key.decode(): array.kvstore[key] for key in array.kvstore.list().result()}


def chunk_grid(*shape):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(shape)}}}


def with_metadata(objects, **changes):
    """A zarr v3 store with members of its metadata replaced."""
    metadata = json.loads(objects["zarr.json"]) | changes
    return objects | {"zarr.json": json.dumps(metadata).encode()}


def info(folder):
    return json.loads((folder / "info.json").read_text())


def assert_holds(folder, expected):
    """The three files of an array's folder all describe `expected`."""
    expected = np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("<"))
    np.testing.assert_array_equal(np.load(folder / "data.npy"), expected, strict=True)
    assert (folder / "data.raw").stat().st_size == expected.nbytes
    assert (folder / "data.raw").read_bytes() == expected.tobytes()
    assert info(folder)["shape"] == list(expected.shape)
