"""Each workload beside its peers, a second time, and at ten times its size."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks import listing
from scripts.benchmarks.harness import GROUPS, OURS, Bench, Run, case, cost, rate, register
from scripts.benchmarks.isolation import NOBODY, as_nobody
from scripts.benchmarks.mount import MIB, requests
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.servers import arrayfs, arrayfs_program, from_memory
from scripts.benchmarks.timing import Reading, timed
from scripts.benchmarks.workloads import TEN, WORKLOADS, Reader, Trial, Workload

CEILING, UNPRIVILEGED, LOCAL = "pyfuse3 from memory", "arrayfs, not root", "a local copy"
BASELINE = "the baseline"
BUDGET_MIB = 2048
# A ratio of this or more is level, as far as a noisy machine can tell.
LEVEL = 0.9
# Ten times an array or an object may take so many times the time, and so many times the memory.
TENFOLD_TIME, TENFOLD_MEMORY = 12, 1.5

ARRAYS_AND_OBJECTS = ["zarr", "downsample", "cast", "dd"]
OTHERS = ["patches", "load-file", "records", "ls", "find"]


@contextmanager
def prepared(workload: Workload, bench: Bench, times: int = 1) -> Iterator[Trial]:
    bucket = workload.bucket(bench, times)
    with bench.served(bucket.name, workload.place) as source:
        yield Trial(workload, bench, bucket, source)


@contextmanager
def local_copy(trial: Trial) -> Iterator[Path]:
    """A folder in which the reader finds what it does in a mount. Reading it checks it."""
    if not trial.workload.files:
        yield trial.bucket.path
        return
    with tempfile.TemporaryDirectory(dir=trial.bench.root) as folder:
        with arrayfs(trial.source) as mount:
            for name in trial.workload.files:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                with (mount.path / name).open("rb") as file, Path(folder, name).open("wb") as copy:
                    shutil.copyfileobj(file, copy, 8 * MIB)
        os.sync()  # Or writing it out would fall into somebody's run.
        yield Path(folder)


def on_fresh_mount(trial: Trial, reader: Reader, *flags: str, **options: Any) -> Run:
    with arrayfs(trial.source, *flags, **options) as mount:
        return trial.bench.measure(partial(reader, mount.path), trial.expected, mount)


def on_ceiling(trial: Trial, reader: Reader, copy: Path) -> Run:
    with from_memory(copy) as mount:
        return trial.bench.measure(partial(reader, mount.path), trial.expected, mount)


def mounts(
    trial: Trial, reader: Reader, copy: Path | None, *flags: str
) -> dict[str, Callable[[], Run]]:
    """Our mount, and the others that the command line asks for. The ceiling serves `copy`."""
    bench, cold = trial.bench, partial(on_fresh_mount, trial)
    contenders = {OURS: partial(cold, reader, *flags)}
    if bench.without_root:
        contenders[UNPRIVILEGED] = partial(cold, partial(as_nobody, reader), *flags, user=NOBODY)
    if bench.baseline:
        contenders[BASELINE] = partial(cold, reader, *flags, program=bench.baseline)
    if bench.with_ceiling and copy:
        contenders[CEILING] = partial(on_ceiling, trial, reader, copy)
    return contenders


def compare(
    workload: Workload,
    work: str,
    runs: dict[str, list[Run]],
    rivals: list[tuple[list[str], float | None]],
) -> list[Row]:
    """Rows for each rival, given by its contenders and its target, and for the other `mounts`."""
    rates = {name: rate(name, workload.amount, workload.unit, its) for name, its in runs.items()}
    rows = [
        Row.against_peers(label, rates[ours], [rates[n] for n in names if n in rates], at_least)
        for ours, label in [(OURS, work), (UNPRIVILEGED, f"{work}: not root")]
        if ours in rates
        for names, at_least in rivals or [([], None)]
    ]
    if BASELINE in rates:
        rows.append(Row.against_peers(work, rates[OURS], [rates[BASELINE]], LEVEL))
    if CEILING in rates:
        rows.append(Row.against_peers(work, rates[OURS], [rates[CEILING]], None))
        if rows[0].peers:
            most = median(rates[CEILING].values) / median(rows[0].peers[0].values)
            rows[0] = replace(rows[0], ceiling=most)
    return rows


def race(workload: Workload, bench: Bench) -> Iterator[Row]:
    with prepared(workload, bench) as trial, ExitStack() as stack:
        if workload.mounted:
            copy = stack.enter_context(local_copy(trial)) if bench.with_ceiling else None
            contenders = mounts(trial, workload.reader, copy)
        else:
            contenders = {OURS: trial.in_process(partial(workload.reader, trial.source))}
        rivals = []
        for rival, at_least in workload.rivals.items() if bench.with_peers else ():
            contenders |= (settings := rival(trial))
            rivals.append((list(settings), at_least))
        runs = bench.take_turns(contenders)
    first, *others = compare(workload, workload.work, runs, rivals)
    used = cost(runs[OURS], workload.size, workload.chunks)
    yield replace(first, cost=used if workload.size else None)
    yield from others
    if most := workload.loop_seconds:
        loop = Figure([cpu.loop for cpu in used.runs], "s", digits=3)
        yield Row.limit(f"{workload.work}: event-loop CPU", loop, f"under {most} s", under=most)
    if workload.bucket is listing.listing_bucket:
        under = listing.OBJECTS / 1000 * 1.1
        yield Row.limit(
            f"{workload.work}: requests", requests(runs[OURS]), "about 100", under=under
        )


def twice(reader: Reader, root: Path) -> Reading:
    """The first read comes just before: some hosts empty an idle page cache within seconds."""
    reader(root)
    return reader(root)


def second_read(workload: Workload, bench: Bench) -> list[Row]:
    reader = partial(twice, workload.reader)
    with prepared(workload, bench) as trial, local_copy(trial) as copy:
        local = {LOCAL: trial.in_process(partial(reader, copy))}
        runs = bench.take_turns(mounts(trial, reader, copy, "--ttl=600") | local)
    at_least = 0.5 if workload.name == "find" else LEVEL
    return compare(workload, f"{workload.work}: second read", runs, [([LOCAL], at_least)])


def tenfold(workload: Workload, bench: Bench) -> Iterator[Row]:
    readers = workload.growing or (workload.reader,) * 2
    with prepared(workload, bench) as once, prepared(workload, bench, TEN) as ten_times:
        usual, large = bench.take_turns(
            {
                "usual size": partial(on_fresh_mount, once, readers[0]),
                "tenfold": partial(on_fresh_mount, ten_times, readers[1]),
            }
        ).values()

    def growth(what: str, of: Callable[[Run], float], unit: str, most: float) -> Row:
        before, after = median(map(of, usual)), median(map(of, large))
        figure = Figure([after / before], f"× of {before:,.1f} {unit}", digits=1)
        if workload.name in OTHERS:
            return Row(f"{work}: {what}", "reported", "not compared", figure)
        return Row.limit(f"{work}: {what}", figure, f"under {most}×", under=most)

    work = f"{workload.work}, tenfold"
    yield growth("time", lambda run: run.seconds, "s", TENFOLD_TIME)
    yield growth("growth of peak RSS", lambda run: run.peak_rss / MIB, "MiB", TENFOLD_MEMORY)
    rss = Figure([run.peak_rss / MIB for run in large], "MiB")
    yield Row.limit(f"{work}: peak RSS", rss, "under 2,048 + 200 MiB", under=BUDGET_MIB + 200)


def add_cases(run: Callable[..., Any], names: list[str], prefix: str, summary: str) -> list[str]:
    for name in names:
        work = WORKLOADS[name].work.replace("`", "")
        register(prefix + name, partial(run, WORKLOADS[name]), work + summary)
    return [prefix + name for name in names]


add_cases(race, list(WORKLOADS), "", ".")
GROUPS["headline"] = [
    *("zarr", "zarr-tls", "zarr-local", "small-tls", "small-local", "downsample", "cast"),
    *("patches", "dd", "load-file", "records", "ls", "find"),
]
GROUPS["small-chunks"] = [
    f"{volume}-{place}"
    for volume in ("small", "shards", "precomputed")
    for place in ("local", "tls")
]
GROUPS["second-read"] = add_cases(
    second_read, [*ARRAYS_AND_OBJECTS, *OTHERS], "second-", ": again, beside local files."
)
GROUPS["tenfold"] = add_cases(
    tenfold, ["small-local", *ARRAYS_AND_OBJECTS, *OTHERS], "tenfold-", ": ten times the size."
)


@case
def start(bench: Bench) -> Iterator[Row]:
    """How long arrayfs --help takes, and a local mount until it is ready."""

    def milliseconds(*arguments: str) -> float:
        run = partial(subprocess.check_output, [*arrayfs_program(), *arguments], timeout=60)
        return 1000 * timed(run, touch=256 * MIB)[0]

    helps, mounts = [], []
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as point:
        for _ in range(max(bench.runs, 5)):
            helps.append(milliseconds("--help"))
            mounts.append(milliseconds("mount", source, point))
            milliseconds("unmount", point)
    yield Row("`arrayfs --help`", "reported", "not compared", Figure(helps, "ms"))
    yield Row("A local mount, until ready", "reported", "not compared", Figure(mounts, "ms"))
