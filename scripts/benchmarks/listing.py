"""A folder of 100,000 objects, and the tools that list it."""

import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmarks.harness import Bench, Bucket
from scripts.benchmarks.mount import MIB
from scripts.benchmarks.timing import Reading, checksum, timed

OBJECTS = 100_000


def checksum_lines(lines: list[str]) -> str:
    return checksum("\n".join(sorted(lines)).encode())


def build(times: int, folder: Path) -> dict[str, Any]:
    sizes = {f"{number:07}.bin": number % 7 for number in range(OBJECTS * times)}
    (folder / "many").mkdir()
    for name, size in sizes.items():
        with (folder / "many" / name).open("wb") as file:
            file.truncate(size)
    lines = [f"{size} {name}" for name, size in sizes.items()]
    return {"sizes": checksum_lines(lines), "names": checksum_lines(list(sizes))}


def listing_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket(f"listing-1-x{times}", partial(build, times), warm=False)


def output_of(*command: object) -> tuple[float, list[str]]:
    run = partial(subprocess.check_output, list(map(str, command)), env={"LC_ALL": "C"})
    seconds, text = timed(run, touch=512 * MIB)
    return seconds, text.decode().splitlines()


def read_ls(root: Path) -> Reading:
    seconds, lines = output_of("ls", "-l", root / "many")
    return Reading(seconds, checksum_lines([f"{w[4]} {w[-1]}" for w in map(str.split, lines[1:])]))


def read_find(root: Path) -> Reading:
    seconds, names = output_of("find", root, "-type", "f", "-printf", r"%f\n")
    return Reading(seconds, checksum_lines(names))
