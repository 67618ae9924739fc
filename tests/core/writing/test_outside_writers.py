"""A format from another package can be created, written, resized and copied to."""

import numpy as np
import pytest

import arrayfs
from arrayfs.core.codecs.chunks import DenseCodec
from arrayfs.core.formats.descriptor import Format
from arrayfs.core.io.folder import read_json
from arrayfs.core.io.plan import KeyPattern
from arrayfs.core.model.array import Axis
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.namespace import plugins, registry
from arrayfs.core.numeric.layout import Layout
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.writing.encoder import ChunkEncoder
from arrayfs.core.writing.writer import ArrayWriter
from tests.core.api.test_copy import copy

KEYS = KeyPattern("-", ("tile",))


class TileEncoder(ChunkEncoder):
    def name_of(self, cell):
        return KEYS.key(cell)

    def encode(self, chunk):
        return chunk.tobytes()


class TileWriter(ArrayWriter):
    name = "tiles"
    marker = "tiles.json"
    shape_key = "size"
    chunk_names = "tile(-[0-9]+)+"
    suffix = ".tiles"

    def documents(self, spec):
        return {self.marker: {"size": spec.shape, "tile": spec.chunks, "type": spec.dtype.name}}

    def open(self, folder, documents):
        return Tiles(folder, **documents[self.marker])

    def encoder(self, array):
        return TileEncoder(array, np.zeros((), array.dtype), array.chunk_shape, array.chunk_shape)

    def layout(self, array):
        return {}

    def set_shape(self, array, marker, shape):
        marker["size"] = shape


class Tiles(ChunkedArray):
    writer = TileWriter

    def __init__(self, folder, size, tile, type):
        fill, axes = np.zeros((), type), list(map(Axis, size, map(Grid, tile)))
        codec = DenseCodec.of(Layout.dense(tile, fill.dtype, range(len(tile))), [])
        super().__init__(folder.engine, folder, "tiles", axes, fill.dtype, {}, fill, [codec])

    async def locate(self, cells, context):
        return KEYS


async def open_tiles(folder):
    document = await read_json(folder, TileWriter.marker)
    return document and Tiles(folder, **document)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    format = Format("tiles", open_tiles, writers={"tiles": TileWriter, "n5": TileWriter})
    monkeypatch.setattr(plugins, "installed_formats", lambda: [format])
    registry.writers.cache_clear()
    yield
    registry.writers.cache_clear()


def test_it_is_listed_last_and_replaces_no_built_in_writer():
    assert list(registry.writers()) == ["zarr3", "zarr2", "n5", "precomputed", "tiles"]
    assert registry.writers()["n5"].name == "n5"


def test_it_is_created_written_resized_and_replaced(tmp_path):
    path, values = tmp_path / "a.tiles", np.arange(35, dtype="uint8").reshape(5, 7)
    array = arrayfs.create(path, shape=(5, 7), dtype="uint8", chunks=3)
    array.write(values)
    array.resize((4, 7))
    np.testing.assert_array_equal(arrayfs.open(path), values[:4])
    arrayfs.create(path, shape=(4, 7), dtype="int8", chunks=3, overwrite=True)
    assert [each.name for each in path.iterdir()] == ["tiles.json"]
    with pytest.raises(arrayfs.Changed, match="dtype has changed"):
        array.read()
    with pytest.raises(arrayfs.BadRequest, match="tiles has no shards"):
        arrayfs.create(tmp_path / "b.tiles", shape=4, dtype="int8", shards=4)


def test_it_is_copied_to(tmp_path):
    arrayfs.create(tmp_path / "a", shape=9, dtype="int16", chunks=4).write(np.arange(9))
    copy(tmp_path / "a", tmp_path / "b", "--format", "tiles")
    assert (tmp_path / "b/tile-2").exists()
    np.testing.assert_array_equal(arrayfs.open(tmp_path / "b"), np.arange(9))
