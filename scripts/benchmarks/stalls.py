"""What it costs when a few replies stall."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from scripts.benchmarks.harness import OURS, Bench, Bucket, Run, case, speed
from scripts.benchmarks.mount import basic_reads
from scripts.benchmarks.report import Row
from scripts.benchmarks.timing import Reading

SHARE, SECONDS = 0.01, 10
CALM = "no stalls"


def cold_with_stalls(
    bench: Bench, bucket: Bucket, reader: Callable[[Path], Reading], expected: str, share: float
) -> Run:
    bench.store.set(pause=share, pause_seconds=SECONDS)
    return bench.cold(bucket, reader, expected)


@case
def stalls(bench: Bench) -> Iterator[Row]:
    """The zarr, the object and the small files, with 1% of replies stalling for 10 s."""
    for work, size, bucket, reader, expected in basic_reads(bench):
        cold = partial(cold_with_stalls, bench, bucket, reader, expected)
        runs = bench.take_turns({OURS: partial(cold, SHARE), CALM: partial(cold, 0)})
        ours, calm = (speed(name, size, runs[name]) for name in (OURS, CALM))
        yield Row.against_peers(f"1% of replies stall for 10 s: {work}", ours, [calm], at_least=0.8)
