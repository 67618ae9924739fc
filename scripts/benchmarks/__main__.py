"""Measure arrayfs beside its peers, cold: from a fake GCS, over TLS and from a local folder.

Prints Markdown tables, and exits 1 on a wrong result or a missed target.
GCSFUSE and ARRAYFS name other builds of those programs.
"""

import argparse
import importlib
import json
import os
import platform
import shlex
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from scripts.benchmarks import FAMILIES, chart
from scripts.benchmarks.harness import CASES, GROUPS, Bench
from scripts.benchmarks.isolation import is_root, isolate
from scripts.benchmarks.report import Row, markdown
from scripts.benchmarks.servers import LATENCY_MS, STREAM_MBPS, serve
from scripts.benchmarks.timing import Failed, proc_bytes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the cases or groups to run (default: all)")
    add("--list", action="store_true", help="list the cases and groups")
    add("--runs", type=int, default=3, metavar="N", help="runs of each contender (default: 3)")
    add("--no-peers", action="store_true", help="run arrayfs alone; ratios are not judged")
    add("--ceiling", action="store_true", help="also race pyfuse3 serving the result from memory")
    add("--not-root", action="store_true", help="also mount and read as nobody; needs root")
    add(
        "--baseline",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="also race the mounts of another build of arrayfs, and be no slower",
    )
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
    names = (name for given in arguments.names for name in GROUPS.get(given, [given]))
    arguments.names = list(dict.fromkeys(names))
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}; see --list")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    if arguments.not_root and not is_root():
        parser.error("--not-root compares with root, so it needs sudo")
    if arguments.baseline and not shutil.which(arguments.baseline[0]):
        parser.error(f"--baseline: there is no program {arguments.baseline[0]}")
    return arguments


def run_case(name: str, root: Path, arguments: argparse.Namespace) -> list[Row]:
    print(name, file=sys.stderr)
    rows: list[Row] = []
    start = time.monotonic()
    try:
        # Mounts end inside the case, so before the store: gcsfuse would retry for ever.
        with serve(root) as store:
            bench = Bench(
                root,
                store,
                arguments.runs,
                with_peers=not arguments.no_peers,
                with_ceiling=arguments.ceiling,
                without_root=arguments.not_root,
                baseline=arguments.baseline,
            )
            rows.extend(CASES[name](bench))
    except Failed as error:
        print(f"  {error}", file=sys.stderr)
        rows.append(Row(f"{name}: {error}", "", "FAILED"))
    print(f"  {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return rows


def describe_method(runs: int) -> str:
    memory = proc_bytes("/proc/meminfo", "MemTotal") / 2**30
    return (
        f"Cold runs: {runs}; median (lowest to highest). "
        "CPU is that of the mount, or of the reader where there is none. "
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
        for name, cases in GROUPS.items():
            print(f"\n{name} stands for:", *cases)
        return 0

    isolate()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    root = arguments.data.resolve()
    root.mkdir(parents=True, exist_ok=True)
    results = {name: run_case(name, root, arguments) for name in arguments.names or CASES}

    rows = [row for its_rows in results.values() for row in its_rows]
    method = describe_method(arguments.runs)
    print(f"{markdown(rows)}\n\n{method}")
    if arguments.json:
        report = {"method": method, "cases": results}
        arguments.json.write_text(json.dumps(report, default=asdict, indent=2) + "\n")
    if arguments.chart:
        firsts = [results[name][0] for name in GROUPS["headline"] if name in results]
        if raced := [row for row in firsts if row.ratio]:
            arguments.chart.write_text(chart.draw(raced))
        else:
            print("No chart was drawn: no headline case ran beside a peer.", file=sys.stderr)
    return int(any(row.verdict in ("MISSED", "FAILED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
