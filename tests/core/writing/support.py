"""Arrays in a store in memory that counts its requests, and the libraries that read them back."""

from contextlib import asynccontextmanager

import numpy as np
import tensorstore as ts
import trio

from arrayfs.core.api.arrays.creation import create_array
from arrayfs.core.namespace import grammar, registry
from arrayfs.core.namespace.recognition import open_folder
from arrayfs.core.numeric import regions
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.write import write_region
from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend

DRIVERS = {"zarr3": "zarr3", "zarr2": "zarr", "n5": "n5", "precomputed": "neuroglancer_precomputed"}


class Recording(MemoryBackend):
    """Its `reads` leave out the metadata, which every write checks."""

    def __init__(self, objects=None):
        super().__init__(objects)
        self.reads, self.changes = [], []
        self.before_change = lambda key: None

    def download(self, key, *rest):
        if key not in {".zattrs", *(writer.marker for writer in registry.writers().values())}:
            self.reads.append(key)
        return super().download(key, *rest)

    def apply(self, change, attempt):
        self.before_change(change.key)
        super().apply(change, attempt)
        self.changes.append(change.key)

    def objects(self):
        return {key: data for key, (data, _) in self._objects.items()}


class Client:
    """One process's way to a store. Several on one backend share nothing else."""

    def __init__(self, bucket):
        self.bucket, self.backend = bucket, bucket.store.backend

    def folder(self):
        return self.bucket.folder("", trio.current_time())

    async def create(self, shape, dtype="uint16", **options):
        flags = {key: options.pop(key) for key in ("exist_ok", "overwrite") if key in options}
        spec = ArraySpec(shape, np.dtype(dtype), **options)
        return await create_array(self.folder(), spec, **flags)

    async def open(self, path=""):
        return await view(await open_folder(self.folder()), path)

    async def load(self, path=""):
        return await read(await self.open(path))


@asynccontextmanager
async def connect(source=None, **options):
    backend = source if isinstance(source, Recording) else Recording(source)
    async with open_paths(backend, **options) as tree:
        yield Client(tree.bucket)


async def view(array, path):
    for name in filter(None, path.split("/")):
        array = (await grammar.lookup(array, name)).item
    return array


async def read(array):
    out = np.empty(array.shape, array.dtype)
    if out.size:
        await array.read(regions.whole(array.shape), out)
    return out


async def write(array, values, path="", transaction=None, **options):
    array = await view(array, path)
    region = regions.whole(array.shape)
    await write_region(array, region, np.asarray(values), transaction, **options)


def by_tensorstore(objects, format, **spec):
    store = ts.KvStore.open("memory://").result()
    for key, data in objects.items():
        store[key] = data
    return ts.open({"driver": DRIVERS[format], **spec}, kvstore=store).result()


def by_zarr(objects):
    import zarr
    from zarr.core.buffer import cpu

    return zarr.open_array({k: cpu.Buffer.from_bytes(v) for k, v in objects.items()}, mode="r")


def assert_same(found, expected):
    found = np.asarray(found)
    assert found.shape == expected.shape
    assert found.astype(expected.dtype).tobytes() == expected.tobytes(), (found, expected)
