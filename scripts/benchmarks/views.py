"""Views of the 1 GiB zarr."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmarks.harness import OURS, Bench, case, speed
from scripts.benchmarks.mount import GIB, SHAPE, fetched_once, zarr_bucket
from scripts.benchmarks.report import Row
from scripts.benchmarks.timing import Reading, checksum_parts, timed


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
