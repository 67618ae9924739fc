"""Measure arrayfs beside its peers, cold, on a fake GCS with a cloud's latency.

Prints a Markdown table, and exits 1 on a wrong result or a missed target.
GCSFUSE and ARRAYFS name other builds of those programs.
"""

import argparse
import importlib
import json
import os
import platform
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from scripts.benchmarks import FAMILIES, chart
from scripts.benchmarks.harness import CASES, Bench
from scripts.benchmarks.isolation import isolate
from scripts.benchmarks.report import Row, markdown
from scripts.benchmarks.servers import LATENCY_MS, STREAM_MBPS, serve
from scripts.benchmarks.timing import Failed, proc_bytes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the cases to run (default: all)")
    add("--list", action="store_true", help="list the cases")
    add("--runs", type=int, default=3, metavar="N", help="runs of each contender (default: 3)")
    add("--no-peers", action="store_true", help="run arrayfs alone; ratios are not judged")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    add("--chart", type=Path, metavar="FILE", help="also draw the headline figures, as SVG")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        default=Path(tempfile.gettempdir(), f"arrayfs-bench-{os.environ.get('USER', 'data')}"),
        help="where the data is built and kept (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; there are {', '.join(CASES)}")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    return arguments


def run_case(name: str, root: Path, runs: int, with_peers: bool) -> list[Row]:
    print(name, file=sys.stderr)
    rows: list[Row] = []
    try:
        # Mounts end inside the case, so before the store: gcsfuse would retry for ever.
        with serve(root) as store:
            rows.extend(CASES[name](Bench(root, store, runs, with_peers)))
    except Failed as error:
        print(f"  {error}", file=sys.stderr)
        rows.append(Row(f"{name}: {error}", "", "FAILED"))
    return rows


def describe_method(runs: int) -> str:
    memory = proc_bytes("/proc/meminfo", "MemTotal") / 2**30
    return (
        f"Cold runs: {runs}; median (lowest to highest). CPU is the mount process's. "
        f"Store: {LATENCY_MS} ms a request, {STREAM_MBPS} MB/s a reply. "
        f"Machine: {len(os.sched_getaffinity(0))} {platform.machine()} cores, {memory:.0f} GiB, "
        f"Python {platform.python_version()}."
    )


def main() -> int:
    for family in FAMILIES:
        importlib.import_module(f"scripts.benchmarks.{family}")
    arguments = parse_arguments()
    if arguments.list:
        for name, function in CASES.items():
            print(f"{name:{max(map(len, CASES))}} ", (function.__doc__ or "").partition("\n")[0])
        return 0

    isolate()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    root = arguments.data.resolve()
    root.mkdir(parents=True, exist_ok=True)
    results = {
        name: run_case(name, root, arguments.runs, not arguments.no_peers)
        for name in arguments.names or CASES
    }

    rows = [row for its_rows in results.values() for row in its_rows]
    method = describe_method(arguments.runs)
    print(f"{markdown(rows)}\n\n{method}")
    if arguments.json:
        report = {"method": method, "cases": results}
        arguments.json.write_text(json.dumps(report, default=asdict, indent=2) + "\n")
    if arguments.chart:
        arguments.chart.write_text(chart.draw([row for row in rows if row.ceiling]))
    return int(any(row.verdict in ("MISSED", "FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
