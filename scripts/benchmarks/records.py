"""Record datasets: a shuffled epoch from the store, and the loader on a local disk."""

import os
import shutil
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import granular
import numpy as np

from arrayfs import DatasetReader, Loader
from scripts.benchmarks.harness import OURS, Bench, Bucket, Run, case
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.servers import gcsfuse
from scripts.benchmarks.timing import Reading, checksum_parts, timed

COUNT, RECORD_BYTES, SHARD_LENGTH = 8000, 50_000, 2000
SPEC = {"data": "array", "label": "i64"}
SEED = 0  # Granular's `Epochs` uses no other.
ORDER = np.random.default_rng([SEED, 0]).permutation(COUNT).tolist()
STREAM = f"train@/shuffle={SEED}/stream.tar"
THREADS, WORKERS, BATCH = 16, 2, 50
# Over gcsfuse at its defaults, a whole epoch would take Granular five minutes.
SLOW_COUNT = 320
WARM_UP_BATCHES = 20


def build_records(times: int, folder: Path) -> dict[str, Any]:
    data = np.random.default_rng(3).integers(0, 256, (COUNT, RECORD_BYTES), np.uint8)
    with granular.ShardedDatasetWriter(
        folder / "train", SPEC, granular.encoders, SHARD_LENGTH
    ) as writer:
        for number, row in enumerate(data):
            writer.append({"data": row, "label": number})
    shards = sorted((folder / "train").iterdir())
    for number in range(len(shards), len(shards) * times):
        copy = folder / f"train/{number:06}"
        shutil.copytree(shards[number % len(shards)], copy, copy_function=os.link)
    order = np.random.default_rng([SEED, 0]).permutation(COUNT * times)
    return {
        "epoch": checksum_parts(data[number % COUNT] for number in order),
        "second": checksum_parts(data[np.random.default_rng([SEED, 1]).permutation(COUNT)]),
        "start": checksum_parts(data[number] for number in ORDER[:SLOW_COUNT]),
        "stored": sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()),
    }


def records_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket(f"records-1-x{times}", partial(build_records, times))


def read_stream(root: Path) -> Reading:
    def epoch() -> list[memoryview]:
        rows = []
        with (
            (root / STREAM).open("rb", buffering=1 << 20) as file,
            tarfile.open(fileobj=file, mode="r:") as tar,
        ):
            for member in tar:
                content = memoryview(file.read(member.size))
                if member.name.endswith(".data.npy"):
                    rows.append(content[-RECORD_BYTES:])
        return rows

    seconds, rows = timed(epoch, touch=2 << 30)
    return Reading(seconds, checksum_parts(rows))


def read_with_granular(count: int, root: Path) -> Reading:
    def epoch() -> list[Any]:
        own = threading.local()

        def read(number: int) -> Any:
            if not hasattr(own, "reader"):  # Threads that shared one would share its seeks.
                own.reader = reader.copy()
            return own.reader[number]["data"]

        reader = granular.ShardedDatasetReader(root / "train", granular.decoders, parallel=False)
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(read, ORDER[:count]))

    seconds, rows = timed(epoch, touch=2 << 30)
    return Reading(seconds, checksum_parts(rows))


def time_loader(loader: Any) -> Reading:
    """The workers are started on the end of the first epoch, and the second is timed."""
    try:
        loader.load({"step": COUNT - WARM_UP_BATCHES * BATCH})
        batches = iter(loader)
        for _ in range(WARM_UP_BATCHES):
            next(batches)

        def epoch() -> str:
            return checksum_parts(next(batches)["data"] for _ in range(COUNT // BATCH))

        return Reading(*timed(epoch, touch=1 << 30))
    finally:
        loader.close()


def load_with_ours(folder: Path) -> Reading:
    return time_loader(Loader(DatasetReader(folder), BATCH, seed=SEED, workers=WORKERS))


def load_with_granular(folder: Path) -> Reading:
    source = granular.sources.Epochs(granular.ShardedDatasetReader(folder, granular.decoders))
    return time_loader(granular.Loader(source, BATCH, workers=WORKERS))


def over_gcsfuse(bench: Bench, bucket: Bucket, fast: bool) -> Run:
    count, expected = (COUNT, "epoch") if fast else (SLOW_COUNT, "start")
    with gcsfuse(bench.store, bucket.name, fast=fast) as mount:
        reader = partial(read_with_granular, count, mount.path)
        return bench.measure(reader, bucket.facts[expected], mount)


def race(
    bench: Bench,
    work: str,
    ours: Callable[[], Run],
    peers: Mapping[str, Callable[[], Run]],
    at_least: float,
    peer_count: int = COUNT,
) -> tuple[Row, list[Run]]:
    runs = bench.take_turns({OURS: ours, **(peers if bench.with_peers else {})})
    figures = [
        Figure(
            [(COUNT if name == OURS else peer_count) / run.seconds for run in its],
            "records/s",
            name=name,
        )
        for name, its in runs.items()
    ]
    return Row.against_peers(work, figures[0], figures[1:], at_least), runs[OURS]


@case
def records_128m(bench: Bench) -> Iterator[Row]:
    """The shuffled epoch with --memory 128M, beside Granular over gcsfuse at its defaults."""
    bucket = records_bucket(bench)
    ours = partial(bench.cold, bucket, read_stream, bucket.facts["epoch"], "--memory=128M")
    peers = {"Granular, default gcsfuse": partial(over_gcsfuse, bench, bucket, False)}
    work = "Shuffled epoch, `--memory 128M`"
    row, runs = race(bench, work, ours, peers, 30, SLOW_COUNT)
    yield row
    fetched = Figure([run.counts["bytes"] / bucket.facts["stored"] for run in runs], "×", digits=2)
    yield Row.limit(f"{work}: fetched", fetched, "under 1.5× the data", under=1.5)
    rss = Figure([run.peak_rss / (1 << 20) for run in runs], "MiB")
    yield Row.limit(f"{work}: peak RSS", rss, "under 128 + 200 MiB", under=128 + 200)


@case
def loader(bench: Bench) -> Iterator[Row]:
    """The Loader on a local disk, beside Granular's with as many workers."""
    bucket = records_bucket(bench)

    def run(load: Callable[[Path], Reading]) -> Run:
        return bench.measure(partial(load, bucket.path / "train"), bucket.facts["second"])

    work, peers = f"`Loader`, {WORKERS} workers", {"Granular": partial(run, load_with_granular)}
    yield race(bench, work, partial(run, load_with_ours), peers, 1.0)[0]
