"""Checkpoints: one tensor, mappings of the plain file, a conversion, and a long listing."""

import mmap
import os
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import safetensors.numpy

from scripts.benchmarks.harness import OURS, Bench, Bucket, case, speed
from scripts.benchmarks.mount import MIB, read_small_npy
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.timing import Reading, checksum, checksum_parts, timed

MODEL, MANY = "model.safetensors", "many.safetensors"
TENSORS, SHAPE, ONE = 32, (2048, 2048), "layers.17.weight"
TENSOR_BYTES = 4 * SHAPE[0] * SHAPE[1]
MODEL_BYTES = TENSORS * TENSOR_BYTES
MANY_TENSORS, THREADS = 10_000, 8


def checksum_tensors(tensors: Mapping[str, Any]) -> str:
    return checksum_parts(tensors[name] for name in sorted(tensors))


def checksum_names(names: list[str]) -> str:
    return checksum("\n".join(sorted(names)).encode())


def build(times: int, folder: Path) -> dict[str, Any]:
    random = np.random.default_rng(4)
    model = {f"layers.{n}.weight": random.random(SHAPE, np.float32) for n in range(TENSORS)}
    model |= {f"{n}.{name}": model[name] for n in range(1, times) for name in model}
    many = {f"model.layers.{n}.weight": np.full(1024, n, np.float32) for n in range(MANY_TENSORS)}
    safetensors.numpy.save_file(model, folder / MODEL)
    safetensors.numpy.save_file(many, folder / MANY)
    return {
        "one": checksum(model[ONE]),
        "all": checksum_tensors(model),
        "half": checksum_parts(model[name].astype(np.float16) for name in sorted(model)),
        "file": checksum(np.memmap(folder / MODEL, mode="r")),
        "names": checksum_names(list(many)),
    }


def checkpoint_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket(f"checkpoints-1-x{times}", partial(build, times))


def read_load_file(name: str, root: Path) -> Reading:
    seconds, tensors = timed(lambda: safetensors.numpy.load_file(root / name))
    return Reading(seconds, checksum_tensors(tensors))


def read_cat(root: Path) -> Reading:
    command = ["cat", str(root / MODEL)]
    seconds, _ = timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
    return Reading(seconds, checksum((root / MODEL).read_bytes()))


def read_regions(root: Path) -> Reading:
    """NumPy lets go of the GIL, so the threads do fault at the same time."""

    def touch() -> Any:
        mapped = np.memmap(root / MODEL, np.uint8, "r")
        with ThreadPoolExecutor(THREADS) as pool:
            list(
                pool.map(lambda part: part[:: mmap.PAGESIZE].sum(), np.array_split(mapped, THREADS))
            )
        return mapped

    seconds, mapped = timed(touch)
    return Reading(seconds, checksum(mapped))


def read_listing(root: Path) -> Reading:
    seconds, names = timed(lambda: os.listdir(root / f"{MANY}@"), touch=64 * MIB)
    return Reading(seconds, checksum_names([name for name in names if name != "info.json"]))


def read_keys(root: Path) -> Reading:
    def keys() -> list[str]:
        with safetensors.safe_open(root / MANY, "numpy") as file:
            return list(file.keys())

    seconds, names = timed(keys, touch=64 * MIB)
    return Reading(seconds, checksum_names(names))


@case
def tensor(bench: Bench) -> Iterator[Row]:
    """One tensor of the 537 MB safetensors file: bytes fetched."""
    bucket = checkpoint_bucket(bench)
    reader = partial(read_small_npy, f"{MODEL}@/{ONE}/data.npy")
    runs = bench.repeat(lambda: bench.cold(bucket, reader, bucket.facts["one"]))
    fetched = Figure([run.counts["bytes"] / TENSOR_BYTES for run in runs], "× its size", digits=2)
    yield Row.limit("One tensor of 537 MB: fetched", fetched, "under 1.25×", under=1.25)


@case
def mapped_threads(bench: Bench) -> Iterator[Row]:
    """8 threads touching separate regions of one mapping, beside cat: time and bytes."""
    bucket = checkpoint_bucket(bench)
    cold = partial(bench.cold, bucket, expected=bucket.facts["file"])
    turns = [(cold(read_regions), cold(read_cat)) for _ in range(bench.runs)]
    threads, cat = (list(runs) for runs in zip(*turns, strict=True))
    work = f"{THREADS} threads, one mapping of 537 MB"
    ours, peer = speed(OURS, MODEL_BYTES, threads), speed("`cat`, on arrayfs", MODEL_BYTES, cat)
    yield Row.against_peers(f"{work}: speed", ours, [peer], at_least=0.5)
    by_cat = median(run.counts["bytes"] for run in cat)
    fetched = Figure([run.counts["bytes"] / by_cat for run in threads], "× `cat`'s", digits=2)
    yield Row.limit(f"{work}: fetched", fetched, "1.2× at most", under=1.2)


@case
def list_tensors(bench: Bench) -> Iterator[Row]:
    """Listing a 10,000-tensor file: data requests, and the time beside the safetensors library."""
    bucket = checkpoint_bucket(bench)
    cold = partial(bench.cold, bucket, expected=bucket.facts["names"])
    turns = [(cold(read_listing), cold(read_keys)) for _ in range(bench.runs)]
    work = f"Listing {MANY_TENSORS:,} tensors"
    reads = Figure([run.counts["reads"] for run, _ in turns], "requests")
    yield Row.limit(f"{work}: data requests", reads, "3 at most", under=4)
    ours = Figure([1000 * run.seconds for run, _ in turns], "ms", name=OURS)
    peer = Figure([1000 * run.seconds for _, run in turns], "ms", name="`safe_open`, on arrayfs")
    yield Row(f"{work}: time", "reported", "not compared", ours, [peer])


@case
def convert(bench: Bench) -> Iterator[Row]:
    """load_file on the 537 MB file cast to float16: speed and bytes fetched."""
    bucket = checkpoint_bucket(bench)
    reader = partial(read_load_file, f"{MODEL}@/cast=float16/data.safetensors")
    runs = bench.repeat(lambda: bench.cold(bucket, reader, bucket.facts["half"]))
    work = "537 MB safetensors, `cast=float16`, `load_file`"
    yield Row(f"{work}: speed", "every byte right", "met", speed(OURS, MODEL_BYTES, runs))
    fetched = Figure([run.counts["bytes"] / MODEL_BYTES for run in runs], "× its size", digits=2)
    yield Row.limit(f"{work}: fetched", fetched, "under 1.1×", under=1.1)
