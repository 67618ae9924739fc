"""Random chains of views over random arrays, against a simple model and TensorStore."""

import json
import os
from contextlib import closing

import numpy as np
import pytest
import tensorstore as ts
from zarr.codecs import BloscCodec

from arrayfs.core.encodings import raw
from arrayfs.core.io import streams
from arrayfs.core.model import chunked
from arrayfs.core.model.array import Array, Axis, Cost
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.views import downsample, elementwise
from tests.support import view_model
from tests.support.inprocess import open_paths
from tests.support.samples import zarr_objects
from tests.support.view_model import NUMBERS, OTHERS, Model, assert_matches, pick

ROUNDS = int(os.environ.get("TESTS_ROUNDS", "1"))  # Raise it for a longer search.


class Strict(Array):
    """An array in memory that holds its callers to the interface."""

    def __init__(self, engine, model, random):
        axes = []
        for size, origin, label in zip(model.values.shape, model.origin, model.labels, strict=True):
            chunk = int(random.integers(1, size + 2))
            axes.append(Axis(size, Grid(chunk, int(random.integers(chunk))), origin, label))
        super().__init__(engine, "strict", "test", axes, model.values.dtype, {})
        self._values = model.values

    def cost(self, region):
        for indices, size in zip(region, self.shape, strict=True):
            assert indices.step > 0 and 0 <= indices[0] <= indices[-1] < size
        return Cost(1, regions.count(region))

    async def read(self, region, out):
        self.cost(region)
        assert (out.shape, out.dtype) == (regions.shape_of(region), self.dtype)
        out[...] = self._values[regions.as_index(region)]


@pytest.fixture(params=["roomy", "cramped"])
def memory(request, monkeypatch):
    """Cramped, small arrays take the paths of huge ones: tiles, ranges, accumulation and bands."""
    if request.param == "roomy":
        return 256 << 20
    for module in elementwise, downsample:
        monkeypatch.setattr(module, "TILE_BYTES", 64)
    monkeypatch.setattr(elementwise, "STEP_ELEMENTS", 16)
    monkeypatch.setattr(chunked, "RANGE_BYTES", 56)
    monkeypatch.setattr(downsample, "_WHOLE_BLOCKS_BYTES", 48)
    monkeypatch.setattr(streams, "_SEQUENTIAL_BYTES", 16)
    monkeypatch.setattr(raw, "_SMALL_BYTES", 0)
    return 1024


async def enter(paths, array, names):
    paths.enter(array)
    return await paths.node("/".join(names))


async def check_view(random, folder, model, note):
    """Its description, a strided region, and its file: at random, then from start to end."""
    expected, array = model.values, folder.content
    file = (await folder.lookup("info.json")).file()
    info = json.loads(bytes(await file.read(0, file.size)))
    found = [tuple(info[key]) for key in ("shape", "origin", "labels")]
    assert found == [expected.shape, model.origin, model.labels], note

    if expected.size:
        region = tuple(
            range(int(random.integers(size)) // 2, size, pick(random, [1, 1, 2, 3, 5]))
            for size in expected.shape
        )
        out = np.empty(regions.shape_of(region), array.dtype, order=pick(random, "CF"))
        assert array.cost(region).chunks > 0
        await array.read(region, out)
        assert_matches(out, expected[regions.as_index(region)], model.error, note)

    with closing(await (await folder.lookup("data.raw")).file().open()) as file:
        assert file.size == expected.nbytes, note
        spans = random.integers(0, file.size + 1, (2, 2)).tolist()
        parts = [bytes(await file.read(start, size // 4)) for start, size in spans]
        step, data = file.size // int(random.integers(1, 12)) + 1, b""
        while part := await file.read(len(data), step):
            data += part
    found = np.frombuffer(data, array.dtype).reshape(expected.shape)
    assert_matches(found, expected, model.error, note)
    if not model.error:  # The order of a float sum may depend on how the read was cut.
        assert parts == [data[start : start + size // 4] for start, size in spans], note


async def test_chains_match_the_model(memory):
    async with open_paths({}, memory) as paths:
        for seed in range(250 * ROUNDS):
            random = np.random.default_rng([memory, seed])
            source = view_model.random_model(random, NUMBERS + OTHERS)
            names, model = view_model.random_chain(random, source)
            folder = await enter(paths, Strict(paths.bucket.engine, source, random), names)
            await check_view(random, folder, model, f"seed {seed}: {source.values.dtype} {names}")


async def test_any_stack_of_index_views_is_one_transform(memory):
    async with open_paths({}, memory) as paths:
        for seed in range(150 * ROUNDS):
            random = np.random.default_rng([memory, seed, 3])
            source = view_model.random_model(random, ["float64"], elements=1000)
            source.values.flat = range(source.values.size)
            names, model = view_model.random_chain(random, source, 8, view_model.INDEX_STEPS)
            stored = Strict(paths.bucket.engine, source, random)
            folder = await enter(paths, stored, names)
            assert not names or folder.content.base is stored
            await check_view(random, folder, model, f"seed {seed}: {names}")


async def test_chains_over_stored_chunks_match_the_model(memory):
    for seed in range(12 * ROUNDS):
        random = np.random.default_rng([memory, seed, 1])
        values = view_model.random_model(random, ["uint8", "int64", "float32"]).values
        chunks = tuple(int(random.integers(size // 3, size + 1)) or 1 for size in values.shape)
        objects = zarr_objects(values, chunks, compressors=[None, "auto", BloscCodec()][seed % 3])
        source = Model(values, (0,) * values.ndim, ("",) * values.ndim)
        async with open_paths(objects, memory) as paths:
            for _ in range(3):
                names, model = view_model.random_chain(random, source)
                folder = await paths.node("/".join(["@", *names]))
                await check_view(random, folder, model, f"seed {seed}: {names}")


SLICES = {"": ..., "4:,:,4:": np.s_[4:, :, 4:], "1": 1, ":,2,1:": np.s_[:, 2, 1:]}


async def test_casts_and_reductions_made_while_decoding_match_the_model(memory, monkeypatch):
    made, convert = [], chunked.ChunkedArray.read_converted

    async def note(*arguments):
        made.append(await convert(*arguments))
        return made[-1]

    monkeypatch.setattr(chunked.ChunkedArray, "read_converted", note)
    for seed in range(20 * ROUNDS):
        random = np.random.default_rng([memory, seed, 3])
        dtype = np.dtype(pick(random, ["uint8", "int16", "uint32", "float32"]))
        values = view_model.random_values(random, tuple(random.integers(5, 20, 3)), dtype)
        values[:4, :4] = 0  # Some chunks are absent.
        chunks = tuple(pick(random, [4, 8, 12, 32]) for _ in range(3))
        objects = zarr_objects(values, chunks, compressors=[None, "auto", BloscCodec()][seed % 3])
        index = pick(random, list(SLICES))
        selected = values[SLICES[index]]
        source = Model(selected, (0,) * selected.ndim, ("",) * selected.ndim)
        factors = [pick(random, [1, 2, 4, 64]) for _ in selected.shape]
        method = pick(random, ["mean", "min", "max"])
        views = {
            f"downsample={','.join(map(str, factors))},{method}": view_model.downsampled(
                source, factors, method
            ),
            "cast=float64": Model(selected.astype("float64"), source.origin, source.labels),
        }
        async with open_paths(objects, memory) as paths:
            for name, model in views.items():
                folder = await paths.node(f"@/{index and 'slice=' + index}/{name}")
                await check_view(random, folder, model, f"seed {seed}: {index} {name}")
    assert made.count(True) > len(made) / 2


@pytest.mark.parametrize("method", view_model.METHODS)
async def test_downsampling_matches_tensorstore(memory, method):
    dtypes = ["bool", "int4", *view_model.INTEGERS[1:5], *view_model.INTEGERS[6:]]
    dtypes += ["float16", "bfloat16", "float32", "float64"]
    async with open_paths({}, memory) as paths:
        for seed in range(len(dtypes) * ROUNDS):
            random = np.random.default_rng([memory, seed, 2])
            source = view_model.random_model(random, [dtypes[seed % len(dtypes)]])
            if method in ("median", "mode"):  # It has no rule for NaN there.
                source.values[source.values != source.values] = 0
            factors = [pick(random, [2, 3, 4, 17]) for _ in source.origin]
            stored = ts.array(source.values)[ts.d[:].translate_to[source.origin]]
            theirs = ts.downsample(stored, factors, method)
            model = view_model.downsampled(source, factors, method)
            model = Model(theirs.read().result(), theirs.origin, model.labels, model.error)
            names = ["downsample=" + ",".join([*map(str, factors), method])]
            folder = await enter(paths, Strict(paths.bucket.engine, source, random), names)
            await check_view(random, folder, model, f"seed {seed}: {source.values.dtype} {names}")
