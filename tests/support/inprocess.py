"""The mount's tree without a mount, for tests that need no kernel."""

import io
import json
import math
from contextlib import asynccontextmanager, closing

import numpy as np

from arrayfs.core.io.connect import open_bucket
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.inside import InsideDirectory, InsideVersion
from arrayfs.core.namespace.plain import Namespace
from arrayfs.core.namespace.resolver import walk
from arrayfs.core.stores.local import LocalBackend
from tests.support.memory import MemoryBackend


class Paths:
    def __init__(self, bucket):
        self.bucket = bucket
        self.root = Namespace(bucket).root()

    def enter(self, content):
        """Make `content`, which need not be stored anywhere, the root."""
        self.root = InsideDirectory(
            InsideVersion(self.bucket, "", math.inf), content, self.bucket.engine
        )

    async def node(self, path):
        return await walk(self.root, [name for name in path.split("/") if name])

    async def list(self, path=""):
        return [name async for name, _ in (await self.node(path)).entries()]

    async def read(self, path, step=128 << 10):
        """The whole file, in reads of the kernel's size."""
        with closing(await (await self.node(path)).file().open()) as file:
            data = bytearray()
            while part := await file.read(len(data), step):
                data += part
        return bytes(data)

    async def load(self, path):
        return np.load(io.BytesIO(await self.read(f"{path}/data.npy")))

    async def info(self, path):
        return json.loads(await self.read(f"{path}/info.json"))


@asynccontextmanager
async def open_paths(source, memory=256 << 20, ttl=60, timeout=20, **options):
    """`source` is a dict of objects, a local folder or a backend."""
    if isinstance(source, dict):
        source = MemoryBackend(source)
    elif not hasattr(source, "configure"):
        source = LocalBackend(str(source))
    options |= {"ttl": ttl, "timeout": timeout, "markers": registry.folder_markers}
    async with open_bucket(source, memory=memory, **options) as bucket:
        yield Paths(bucket)
