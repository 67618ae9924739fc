"""What a case is written with: cached data, measured runs, and turns between contenders."""

import fcntl
import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.servers import Mount, Store, arrayfs
from scripts.benchmarks.timing import Failed, Reading, in_fresh_process

OURS = "arrayfs"


@dataclass(frozen=True)
class Bucket:
    name: str
    path: Path
    # What the builder returned: checksums taken from the data before any reader or codec saw it.
    facts: dict[str, Any]


@dataclass(frozen=True)
class Run:
    seconds: float
    # The store's counters, such as "requests" and "bytes".
    counts: Counter[str]
    # Of the mount process, if there is one.
    cpu_seconds: float | None = None
    peak_rss: int = 0


@dataclass(frozen=True)
class Bench:
    root: Path
    store: Store
    runs: int
    with_peers: bool

    def bucket(
        self, name: str, build: Callable[[Path], dict[str, Any]], warm: bool = True
    ) -> Bucket:
        """Fill a bucket once and keep it. Change `name` whenever `build` changes its output."""
        path, facts = self.root / name, self.root / f"{name}.json"
        with (self.root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (facts.exists() and path.is_dir()):
                print(f"  building {path}", file=sys.stderr)
                facts.unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir()
                facts.write_text(json.dumps(build(path)))
                os.sync()  # Or writing it out would fall into somebody's run.
        # The store must serve from memory, or whoever runs first pays for the disk.
        for file in filter(Path.is_file, path.rglob("*") if warm else ()):
            with file.open("rb") as stream:
                while stream.read(1 << 20):
                    pass
        return Bucket(name, path, json.loads(facts.read_text()))

    def measure(
        self, reader: Callable[[], Reading], expected: str, mount: Mount | None = None
    ) -> Run:
        """Run `reader` once and check its checksum. What mounting cost is not counted."""
        self.store.take_counts()
        cpu_before = mount.cpu_seconds() if mount else 0
        reading = in_fresh_process(reader)
        if reading.checksum != expected:
            raise Failed(f"wrong result: got {reading.checksum}; expected {expected}")
        counts = self.store.take_counts()
        if mount is None:
            return Run(reading.seconds, counts)
        return Run(reading.seconds, counts, mount.cpu_seconds() - cpu_before, mount.peak_rss())

    def cold(
        self, bucket: Bucket, reader: Callable[[Path], Reading], expected: str, *flags: str
    ) -> Run:
        """Measure `reader`, given the mount point, on a fresh arrayfs mount with `flags`."""
        with arrayfs(self.store, bucket.name, *flags) as mount:
            return self.measure(partial(reader, mount.path), expected, mount)

    def repeat(self, ours: Callable[[], Run]) -> list[Run]:
        return self.take_turns({OURS: ours})[OURS]

    def race(
        self,
        work: str,
        size: int,
        ours: Callable[[], Run],
        peers: Mapping[str, Callable[[], Run]],
        at_least: float,
    ) -> Row:
        """Compare our speed over `size` bytes with that of the fastest of `peers`."""
        runs = self.take_turns({OURS: ours, **(peers if self.with_peers else {})})
        figures = [speed(name, size, its_runs) for name, its_runs in runs.items()]
        return Row.against_peers(work, figures[0], figures[1:], at_least)

    def take_turns(self, contenders: Mapping[str, Callable[[], Run]]) -> dict[str, list[Run]]:
        runs: dict[str, list[Run]] = {name: [] for name in contenders}
        names = list(contenders)
        for turn in range(self.runs):
            # Rotate, so that nobody always inherits the same neighbour's after-effects.
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                run = contenders[name]()
                runs[name].append(run)
                cpu = "" if run.cpu_seconds is None else f", {run.cpu_seconds:.2f} s CPU"
                print(
                    f"  {name}: {run.seconds:.2f} s{cpu}, {run.counts['requests']:,} requests, "
                    f"{run.counts['bytes'] / 1e6:,.1f} MB fetched",
                    file=sys.stderr,
                )
        return runs


def speed(name: str, size: int, runs: list[Run]) -> Figure:
    cpu = [run.cpu_seconds for run in runs if run.cpu_seconds is not None]
    values = [size / 1e6 / run.seconds for run in runs]
    return Figure(values, "MB/s", name=name, cpu_seconds=median(cpu) if cpu else None)


Case = Callable[[Bench], Iterable[Row]]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    """Register a case under its function's name. `--list` shows its docstring's first line."""
    name = function.__name__.replace("_", "-")
    if CASES.setdefault(name, function) is not function:
        raise ValueError(f"two cases are named {name}")
    return function
