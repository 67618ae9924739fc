"""`mkdir new.zarr@`: a folder that is only in this mount, until a `data.npy` is written to it."""

import math
import time
from collections.abc import AsyncGenerator

from arrayfs.core.base.errors import NotFound
from arrayfs.core.io.folder import Folder
from arrayfs.core.namespace.nodes import Directory, Node, Resolution


class NewArray(Directory):
    holds_state = True

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._made_ns = time.time_ns()

    @property
    def expires(self) -> float:
        return -math.inf  # So that the array shows as soon as it is there.

    @property
    def mtime_ns(self) -> int:
        return self._made_ns

    async def lookup(self, name: str, resolution: Resolution | None = None) -> Node:
        raise NotFound(f"{self.folder.locate()}: no data.npy has been written to it yet")

    async def entries(self) -> AsyncGenerator[tuple[str, Node | None]]:
        nothing: tuple[tuple[str, Node], ...] = ()
        for entry in nothing:
            yield entry
