"""Views of the 1 GiB zarr."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.harness import OURS, Bench, Bucket, case, speed
from scripts.benchmarks.mount import GIB, SHAPE, fetched_once, make_volume, zarr_bucket
from scripts.benchmarks.report import Row
from scripts.benchmarks.timing import Reading, checksum, checksum_parts, timed

PATCHES, THREADS, SIDE = 1000, 16, 64


def corners(times: int) -> list[list[int]]:
    room = np.array(SHAPE) - SIDE + 1
    return np.random.default_rng(5).integers(0, room, (PATCHES * times, 3)).tolist()


def patch_index(corner: list[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + SIDE) for at in corner)


def patch_path(corner: list[int]) -> str:
    return f"vol.zarr@/slice={','.join(f'{at}:{at + SIDE}' for at in corner)}/data.npy"


def sums_of(load: Callable[[list[int]], Any], times: int = 1) -> bytes:
    """The checksum of each patch. They are used up as they come, as in training."""
    with ThreadPoolExecutor(THREADS) as pool:
        return "".join(pool.map(lambda corner: checksum(load(corner)), corners(times))).encode()


def patches_bucket(bench: Bench, times: int = 1) -> Bucket:
    """The same zarr, however many `times` the patches."""

    def build(_: Path) -> dict[str, Any]:
        volume = make_volume()
        return {"patches": checksum(sums_of(lambda at: volume[patch_index(at)].copy(), times))}

    return replace(zarr_bucket(bench), facts=bench.bucket(f"patches-1-x{times}", build).facts)


def read_patches(times: int, root: Path) -> Reading:
    seconds, sums = timed(lambda: sums_of(lambda at: np.load(root / patch_path(at)), times))
    return Reading(seconds, checksum(sums))


def patches_of(array: Any) -> bytes:
    return sums_of(lambda corner: array[patch_index(corner)].read().result())


def read_transposed(root: Path) -> Reading:
    """The checksum is that of the result turned back, a plane at a time."""
    path = root / "vol.zarr@/transpose=2,1,0/data.raw"
    seconds, array = timed(lambda: np.fromfile(path, np.uint16))
    volume = array.reshape(SHAPE[::-1]).T
    slabs = (volume[z : z + 32].copy(order="K") for z in range(0, SHAPE[0], 32))
    return Reading(seconds, checksum_parts(plane.tobytes() for slab in slabs for plane in slab))


@case
def transposed(bench: Bench) -> Iterator[Row]:
    """The 1 GiB zarr with its axes reversed: bytes fetched."""
    bucket = zarr_bucket(bench)
    runs = bench.repeat(partial(bench.cold, bucket, read_transposed, bucket.facts["all"]))
    work = "1 GiB zarr, `transpose=2,1,0`"
    yield Row(f"{work}: speed", "every byte right", "met", speed(OURS, GIB, runs))
    yield fetched_once(work, runs, bucket.facts["stored"], "each chunk once")
