"""Versioned datasets on a local disk: building, growing, and a table of a million rows."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import granular
import numpy as np
import simplejpeg

from arrayfs import DatasetReader
from arrayfs.core.api.datasets.sources import detect  # noqa: F401 - importing is not timed
from arrayfs.daemon.cli import cli
from arrayfs.daemon.datasets import commands  # noqa: F401
from scripts.benchmarks.harness import Bench, Run, case
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.timing import Failed, Reading, checksum_parts, timed

PICTURES, ROWS = 10_000, 1_000_000
_PEAK = (
    "import atexit, sys; from arrayfs.daemon.cli import main; "
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
)


def picture(number: int, side: int) -> bytes:
    pixels = np.random.default_rng(number).integers(0, 256, (side, side, 3), np.uint8)
    return bytes(simplejpeg.encode_jpeg(pixels, 80))


def write_pictures(folder: Path, numbers: range, side: int) -> None:
    for number in numbers:
        (label := folder / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        (label / f"{number:05}.jpg").write_bytes(picture(number, side))


def build_pictures(folder: Path) -> dict[str, Any]:
    write_pictures(folder, range(PICTURES), 176)
    files = sorted(folder.rglob("*.jpg"))
    size = sum(file.stat().st_size for file in files)
    return {"files": checksum_parts(file.read_bytes() for file in files), "size": size}


def build_tables(folder: Path) -> dict[str, Any]:
    for name, count in ("whole", ROWS), ("quarter", ROWS // 4):
        with (folder / f"{name}.jsonl").open("w") as file:
            for number in np.random.default_rng(0).permutation(count).tolist():
                row = {"id": f"r{number:07}", "label": number % 10, "text": f"caption {number}"}
                file.write(json.dumps(row) + "\n")
    (folder / "one.jsonl").write_text('{"id": "r0500000", "label": 77}\n')
    return {}


def dataset(*words: object) -> Any:
    """Run a command in this process, and give its JSON."""
    with redirect_stdout(TextIOWrapper(output := BytesIO())) as _kept:
        cli(["dataset", *map(str, words), "--json"], standalone_mode=False)
    return json.loads(output.getvalue())


def peak_of(*words: object) -> tuple[float, float]:
    """The seconds and the peak MiB of a command in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, "-c", _PEAK, "dataset", *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode:
        raise Failed(result.stderr[:500])
    return time.perf_counter() - start, int(result.stderr.partition("VmHWM:")[2].split()[0]) / 1024


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_with_ours(source: Path, target: Path) -> None:
    dataset("build", target, "--from", source)


def write_with_granular(source: Path, target: Path) -> None:
    spec = {"file": "bytes", "file_name": "utf8", "label": "utf8"}
    with granular.DatasetWriter(target, spec, granular.encoders) as writer:
        for file in sorted(source.rglob("*.jpg")):
            name, label = f"{file.parent.name}/{file.name}", file.parent.name
            writer.append({"file": file.read_bytes(), "file_name": name, "label": label})


def time_writing(write: Callable[[Path, Path], None], source: Path) -> Reading:
    with TemporaryDirectory(dir=source.parent) as scratch:
        seconds, _ = timed(partial(write, source, target := Path(scratch, "pets")), touch=1 << 30)
        return Reading(seconds, checksum_parts(row["file"] for row in DatasetReader(target)))


def time_head(path: Path) -> Reading:
    seconds, rows = timed(partial(dataset, "head", path), touch=1 << 28)
    return Reading(seconds, rows[-1]["key"])


@case
def dataset_build(bench: Bench) -> Iterator[Row]:
    """`dataset build` from 10,000 pictures, beside Granular's writer on the same files."""
    bucket = bench.bucket("pictures-1", build_pictures)

    def run(write: Callable[[Path, Path], None]) -> Run:
        return bench.measure(partial(time_writing, write, bucket.path), bucket.facts["files"])

    peers = {"Granular": partial(run, write_with_granular)}
    work = "`dataset build`, 10,000 pictures"
    yield bench.race(work, bucket.facts["size"], partial(run, write_with_ours), peers, 0.5)


@case
def dataset_growth(bench: Bench) -> Iterator[Row]:
    """What one more row adds to the store of 200 small pictures."""
    with TemporaryDirectory(dir=bench.root) as scratch:
        source, target, sizes = Path(scratch, "photos"), Path(scratch, "pets"), []
        for count in 200, 201:
            write_pictures(source, range(count), 48)
            peak_of("build", target, "--from", source)
            sizes.append(stored_bytes(target))
        if len(DatasetReader(target)) != 201:
            raise Failed("the row was not added")
    growth = Figure([100 * (sizes[1] / sizes[0] - 1)], "%", digits=2)
    yield Row.limit("One row added to 200 pictures: growth", growth, "under 2%", under=2)


@case
def dataset_million(bench: Bench) -> Iterator[Row]:
    """A million rows: the build's memory, `head`, and a patch of one row."""
    tables = bench.bucket("tables-1", build_tables).path
    with TemporaryDirectory(dir=bench.root) as scratch:
        target, peaks = Path(scratch, "rows"), {}
        for name in "quarter", "whole":
            shutil.rmtree(target, ignore_errors=True)
            words = "build", target, "--from", tables / f"{name}.jsonl", "--key", "id"
            seconds, peaks[name] = peak_of(*words)
            print(f"  {name}: {seconds:.1f} s, {peaks[name]:.0f} MiB", file=sys.stderr)
        heads = bench.repeat(partial(bench.measure, partial(time_head, target), "r0000004"))
        size = stored_bytes(target)
        peak_of("build", target, "--from", tables / "one.jsonl", "--key", "id", "--patch")
        growth = stored_bytes(target) - size
        if DatasetReader(target)[500_000]["label"] != 77:
            raise Failed("the patch was not applied")
    work = "A million rows"
    peak = Figure([peaks["whole"]], "MiB")
    yield Row.limit(f"{work}: the build's peak RSS", peak, "under 300 MiB", under=300)
    ratio = Figure([peaks["whole"] / peaks["quarter"]], "×", digits=2)
    yield Row.limit(f"{work}: the same, over that of 250,000", ratio, "under 1.5×", under=1.5)
    head = Figure([run.seconds for run in heads], "s", digits=3)
    yield Row.limit(f"{work}: `head`, after start-up", head, "under 1 s", under=1)
    written = Figure([growth / 1e3], "kB", digits=1)
    limit = f"under 1% of the table's {size / 1e6:.0f} MB"
    yield Row.limit(f"{work}: a patch of one row writes", written, limit, under=size / 1e5)
