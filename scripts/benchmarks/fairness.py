"""Sharing a process: small reads beside heavy ones, work that nobody waits for, and sockets."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tensorstore as ts

import arrayfs
from scripts.benchmarks import formats, servers
from scripts.benchmarks.harness import Bench, Bucket, case
from scripts.benchmarks.mount import CHUNKS, SHAPE, repeat_slabs, zarr_bucket
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.timing import Failed, Reading, checksum_parts, in_fresh_process, timed

READERS = 16
# Each heavy reader has so many copies of the 1 GiB zarr to itself, and never reaches their end.
COPIES = 10
# The first is read piece by piece. The second is so small that `open` computes all of it.
HEAVY_VIEWS = "downsample=8,8,8", "downsample=32,32,32"
SMALL_READS, SIDE = 15, 100
GRACE_SECONDS = 2
ARRAYS = 100


def small_corners(beside: bool) -> list[tuple[int, int, int]]:
    """Each lies in a chunk that nothing else reads, in the first copy of the zarr."""
    cells = list(np.ndindex(*np.floor_divide(SHAPE, CHUNKS)))[beside::2][:SMALL_READS]
    return [(z * CHUNKS[0], y * CHUNKS[1], x * CHUNKS[2]) for z, y, x in cells]


def build_vast(usual: Bucket, folder: Path) -> dict[str, Any]:
    times = 1 + READERS * COPIES
    shutil.copytree(usual.path / "vol.zarr/c", folder / "vol.zarr/c", copy_function=os.link)
    repeat_slabs(folder / "vol.zarr/c", times)
    metadata = json.loads((usual.path / "vol.zarr/zarr.json").read_text())
    metadata["shape"][0] *= times
    (folder / "vol.zarr/zarr.json").write_text(json.dumps(metadata))
    volume = ts.open({"driver": "zarr3", "kvstore": f"file://{folder}/vol.zarr/"}).result()
    return {
        name: checksum_parts(
            volume[z, y : y + SIDE, x : x + SIDE].read().result()
            for z, y, x in small_corners(beside)
        )
        for name, beside in [("alone", False), ("beside", True)]
    }


def read_small(root: Path, beside: bool) -> Reading:
    """The time is that of the median read."""
    views = [f"slice={z},{y}:{y + SIDE},{x}:{x + SIDE}" for z, y, x in small_corners(beside)]
    reads = [timed(partial(np.load, root / f"vol.zarr@/{view}/data.npy"), 0) for view in views]
    seconds, patches = zip(*reads, strict=True)
    return Reading(median(seconds), checksum_parts(patches))


def heavy_path(number: int) -> str:
    start, view = SHAPE[0] * (1 + number * COPIES), HEAVY_VIEWS[number % len(HEAVY_VIEWS)]
    return f"vol.zarr@/slice={start}:{start + SHAPE[0] * COPIES}/{view}/data.raw"


def crowded(bench: Bench, bucket: Bucket) -> tuple[float, float, int]:
    """The seconds of a small read alone and in the crowd, and the requests in a second after it."""

    def small(beside: bool) -> float:
        reading, _ = in_fresh_process(partial(read_small, mount.path, beside))
        reading.check(bucket.facts["beside" if beside else "alone"])
        return reading.seconds

    # The mount ends first, since even a killed reader may wait for its answer.
    with ExitStack() as stack, servers.arrayfs(bench.store.source(bucket.name)) as mount:
        alone = small(beside=False)
        commands = (["cat", str(mount.path / heavy_path(number))] for number in range(READERS))
        readers = [stack.enter_context(servers.running(c, subprocess.DEVNULL)) for c in commands]
        time.sleep(1)  # Reading ahead grows to its full size meanwhile.
        bench.store.counts()
        beside = small(beside=True)
        busy = bench.store.counts()["requests"]
        if any(reader.poll() is not None for reader in readers):
            raise Failed("a heavy reader ended before the small reads did")
        for reader in readers:
            reader.kill()
        time.sleep(GRACE_SECONDS)
        bench.store.counts()
        time.sleep(1)
        late = bench.store.counts()["requests"]
    print(
        f"  {alone * 1e3:.0f} ms alone, {beside * 1e3:.0f} ms beside {busy:,} requests; "
        f"then {late:,} requests a second",
        file=sys.stderr,
    )
    return alone, beside, late


@case
def fairness(bench: Bench) -> Iterator[Row]:
    """A small read beside 16 readers of heavy views, and the requests after they are killed."""
    bucket = bench.bucket("vast-1", partial(build_vast, zarr_bucket(bench)), warm=False)
    alone, beside, late = zip(*(crowded(bench, bucket) for _ in range(bench.runs)), strict=True)
    unit = f"× its {median(alone) * 1e3:.0f} ms alone"
    slowdown = Figure(np.divide(beside, alone).tolist(), unit, digits=1)
    yield Row.limit(f"A small read beside {READERS} heavy readers", slowdown, "under 4×", under=4)
    work = f"{GRACE_SECONDS} s after those readers are killed"
    yield Row.limit(work, Figure(late, "requests/s"), "none", under=1)


def build_arrays(folder: Path) -> dict[str, Any]:
    for number in range(ARRAYS):
        metadata = {"shape": [4], "data_type": "uint8"}
        array = formats.create(folder / str(number), "zarr3", metadata=metadata)
        array.write(number + 1).result()
    return {}


def count_descriptors(source: servers.Source) -> int:
    """Each array is in a folder of its own, as the arrays of different datasets are."""
    arrays = [arrayfs.open(f"{source.url}/{n}/vol", **source.options) for n in range(ARRAYS)]
    if [array.read().tolist() for array in arrays] != [[n + 1] * 4 for n in range(ARRAYS)]:
        raise Failed("wrong result")
    return len(os.listdir("/proc/self/fd"))


@case
def descriptors(bench: Bench) -> Iterator[Row]:
    """The descriptors of a Python process that has opened and read 100 arrays on one host."""
    source = bench.store.source(bench.bucket("arrays-1", build_arrays).name)
    bench.store.set(latency_ms=0)
    held, _ = in_fresh_process(partial(count_descriptors, source))
    work = f"{ARRAYS} arrays open in Python"
    yield Row.limit(work, Figure([held], "descriptors"), "under 40", under=40)
