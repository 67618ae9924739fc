"""Abuse real mounts, and check that they never lie, hang or outgrow their memory.

Prints a Markdown table, and exits 1 if any check fails. ARRAYFS names another build.
"""

import argparse
import importlib
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from scripts.benchmarks.isolation import isolate
from scripts.scenarios import FAMILIES
from scripts.scenarios.harness import SCENARIOS, Check, run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/stress", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the scenarios to run (default: all)")
    add("--list", action="store_true", help="list the scenarios")
    add("--seed", type=int, default=0, help="for every random choice (default: 0)")
    add("--minutes", type=float, default=30, help="the length of the soak (default: 30)")
    add("--short", action="store_true", help="a few seconds of each, as in the tests")
    add("--json", type=Path, metavar="FILE", help="also write the checks here")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in SCENARIOS]:
        parser.error(f"no scenario is named {unknown[0]}; there are {', '.join(SCENARIOS)}")
    if not 1 <= arguments.minutes <= 24 * 60:
        parser.error("--minutes must be from 1 to 1440")
    if arguments.seed < 0:
        parser.error("--seed must be 0 or more")
    return arguments


def markdown(results: dict[str, list[Check]]) -> str:
    lines = [["Scenario", "Check", "Measured", "Must be", "Result"], ["---"] * 5]
    for name, checks in results.items():
        lines += [[name, c.what, c.measured, c.target, c.verdict] for c in checks]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def main() -> int:
    for family in FAMILIES:
        importlib.import_module(f"scripts.scenarios.{family}")
    arguments = parse_arguments()
    if arguments.list:
        for name, function in SCENARIOS.items():
            summary = (function.__doc__ or "").partition("\n")[0]
            print(f"{name:{max(map(len, SCENARIOS))}} ", summary)
        return 0

    isolate()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    results = {
        name: run(name, arguments.seed, arguments.short, arguments.minutes * 60)
        for name in arguments.names or SCENARIOS
    }
    print(f"{markdown(results)}\n\nSeed: {arguments.seed}.")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, default=asdict, indent=2) + "\n")
    return int(not all(check.passed for checks in results.values() for check in checks))


if __name__ == "__main__":
    sys.exit(main())
