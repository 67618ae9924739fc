"""Stores in memory, for the tests of formats."""

from tests.support.inprocess import open_paths
from tests.support.memory import MemoryBackend


class CountingBackend(MemoryBackend):
    def __init__(self, objects):
        super().__init__(objects)
        self.sizes = {key: len(data) for key, data in objects.items()}
        self.downloads = []  # (key, bytes); an absent key gives 0 bytes.

    def download(self, key, span, *rest):
        self.downloads.append((key, len(span.within(self.sizes.get(key, 0)))))
        return super().download(key, span, *rest)

    def fetched(self):
        return sum(size for _, size in self.downloads)


def under(prefix, objects):
    return {f"{prefix}/{key}": data for key, data in objects.items()}


async def load(objects, path="@"):
    async with open_paths(objects) as paths:
        return await paths.load(path)
