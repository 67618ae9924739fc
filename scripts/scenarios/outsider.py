"""Stored data as somebody without the mount sees and changes it, in a bucket or a local folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd
from numpy.typing import NDArray

from scripts.scenarios import pattern
from scripts.scenarios.harness import Trial
from scripts.scenarios.rig import Store, serve


@dataclass(frozen=True)
class LocalStore:
    root: Path

    def __fspath__(self) -> str:
        return str(self.root)

    def put(self, key: str, data: bytes) -> None:
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.root.with_suffix(".draft")).write_bytes(data)
        os.replace(draft, self.root / key)

    def delete(self, key: str) -> None:
        (self.root / key).unlink()

    def get(self, key: str) -> bytes | None:
        return path.read_bytes() if (path := self.root / key).is_file() else None

    def keys(self) -> list[str]:
        return [str(path.relative_to(self.root)) for path in self.root.rglob("*") if path.is_file()]


@contextmanager
def empty_store(trial: Trial, kind: str) -> Iterator[Store | LocalStore]:
    """A "local" folder, or a "GCS" bucket that fails, and loses the replies to writes."""
    if kind == "local":
        (root := trial.folder / f"local-{len(os.listdir(trial.folder))}").mkdir()
        yield LocalStore(root)
        return
    with serve(trial) as store:
        store.set(fail=0.03, cut=0.03, lose=0.03)
        yield store


@dataclass(frozen=True)
class StoredArray:
    """A zarr of uint64 whose chunks divide its shape."""

    store: Store | LocalStore
    name: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]

    def create(self, values: NDArray[Any]) -> None:
        codecs = [pattern.LITTLE_ENDIAN, pattern.codec("zstd", level=1, checksum=False)]
        metadata = pattern.zarr_metadata(self.shape, self.chunks, codecs)
        self.store.put(f"{self.name}/zarr.json", metadata)
        for key, region in self.regions().items():
            self.put(key, values[region])

    def regions(self) -> dict[str, tuple[slice, ...]]:
        """By the key of their chunk."""
        return {
            "/".join([self.name, "c", *map(str, cell)]): tuple(
                slice(at * size, (at + 1) * size)
                for at, size in zip(cell, self.chunks, strict=True)
            )
            for cell in np.ndindex(*np.floor_divide(self.shape, self.chunks))
        }

    def put(self, key: str, values: NDArray[Any]) -> None:
        self.store.put(key, Zstd(1).encode(values.tobytes()))

    def read(self) -> pattern.Words:
        values = np.zeros(self.shape, np.uint64)
        for key, region in self.regions().items():
            if (data := self.store.get(key)) is not None:
                values[region] = np.frombuffer(Zstd().decode(data), "<u8").reshape(self.chunks)
        return values
