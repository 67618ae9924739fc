"""One 256 MiB volume in small chunks: as a zarr, inside shards, and as a precomputed volume."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.benchmarks.formats import create, fill
from scripts.benchmarks.harness import Bench, Bucket
from scripts.benchmarks.mount import repeat_slabs
from scripts.benchmarks.timing import checksum, checksum_parts

SHAPE, CHUNKS, SHARDS = (256, 1024, 1024), (32, 32, 32), (256, 256, 256)
PRECOMPUTED_CHUNKS = (64, 64, 64)
# The format stores x fastest. Any other order would mostly measure who transposes faster.
AS_STORED = "transpose=3,2,1,0"
CODECS = [{"name": "bytes"}, {"name": "zstd"}]


def make_volume() -> NDArray[np.uint8]:
    """Four bits of noise, which zstd stores in about half the space."""
    return np.random.default_rng(6).integers(0, 16, SHAPE, np.uint8)


def create_zarr(folder: Path, chunks: tuple[int, ...], codecs: list[Any], times: int = 1) -> Any:
    metadata = {
        "shape": (SHAPE[0] * times, *SHAPE[1:]),
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "codecs": codecs,
    }
    return create(folder, "zarr3", metadata=metadata)


def build_zarr(times: int, folder: Path) -> dict[str, Any]:
    volume = make_volume()
    fill(create_zarr(folder, CHUNKS, CODECS, times)[: SHAPE[0]], volume)
    repeat_slabs(folder / "vol/c", times)
    return {"all": checksum_parts([volume] * times)}


def build_shards(folder: Path) -> dict[str, Any]:
    sharding = {"chunk_shape": CHUNKS, "codecs": CODECS}
    codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return fill(create_zarr(folder, SHARDS, codecs), make_volume())


def build_precomputed(folder: Path) -> dict[str, Any]:
    array = create(
        folder,
        "neuroglancer_precomputed",
        multiscale_metadata={"type": "image", "data_type": "uint8", "num_channels": 1},
        scale_metadata={
            "size": SHAPE[::-1],
            "resolution": [8, 8, 8],
            "chunk_size": PRECOMPUTED_CHUNKS,
            "encoding": "raw",
        },
    )
    volume = make_volume()
    return fill(array, volume.T[..., None].copy()) | {AS_STORED: checksum(volume)}


def zarr_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket(f"small-1-x{times}", partial(build_zarr, times))


def shards_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket("small-shards-1", build_shards)


def precomputed_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket("small-precomputed-2", build_precomputed)
