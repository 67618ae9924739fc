"""Workloads that would make a table or a cache grow without end."""

import io
import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import numpy as np

from scripts.scenarios import pattern
from scripts.scenarios.harness import MIB, Check, Trial, scenario
from scripts.scenarios.rig import Mount, Put, mounted, serve

THREADS = 16
MEMORY_MIB = 64


def in_threads(mount: Mount, what: str, count: int, is_right: Callable[[int], bool]) -> list[Check]:
    def work(first: int) -> list[str]:
        return [f"number {n}" for n in range(first, count, THREADS) if not is_right(n)]

    started = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        wrong = [each for found in pool.map(work, range(THREADS)) for each in found]
    return [
        Check(what, f"{count:,} in {time.monotonic() - started:.0f} s"),
        Check.none("wrong answers", wrong),
        mount.memory_check(),
        mount.log_check(),
    ]


@scenario
def open_files(trial: Trial) -> Iterator[Check]:
    """500 open files, a fifth of them arrays, with 100,000 small random reads."""
    files, reads, size = trial.size((500, 100_000, 4 * MIB), (50, 300, 256 << 10))
    chunk = 64 << 10

    def fill(put: Put) -> None:
        for number in range(files):
            data = pattern.content(number, size)
            if number % 5:
                put(f"{number}", data)
                continue
            metadata = pattern.zarr_metadata([size], [chunk], [pattern.LITTLE_ENDIAN], "uint8")
            put(f"{number}/zarr.json", metadata)
            for start in range(0, size, chunk):
                put(f"{number}/c/{start // chunk}", data[start : start + chunk])

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    with (
        serve(trial, fill) as store,
        mounted(trial, store, memory_mib=MEMORY_MIB) as mount,
        ExitStack() as stack,
    ):
        names = [f"{number}" if number % 5 else f"{number}@/data.raw" for number in range(files)]
        opened = [stack.enter_context(open(mount.path / name, "rb", 0)) for name in names]

        def is_right(read: int) -> bool:
            random = Random(trial.seed << 32 | read)
            number, length = random.randrange(files), random.randint(1, 4096)
            offset = random.randrange(size - length)
            found = os.pread(opened[number].fileno(), length, offset)
            return found == pattern.content(number, length, 0, offset)

        yield from in_threads(mount, f"reads of {files} open files", reads, is_right)


@scenario
def walk(trial: Trial) -> Iterator[Check]:
    """`find` over 2 million keys: half in one folder, half in 25,000."""
    half = trial.size(1_000_000, 1200)

    def keys() -> Iterator[tuple[str, int]]:
        yield from ((f"flat/{number:07}", number % 7) for number in range(half))
        yield from ((f"tree/{n // 4000:03}/{n // 40:05}/{n:07}", n % 5) for n in range(half))

    def fill(put: Put) -> None:
        for key, size in keys():
            put(key, bytes(size))

    with serve(trial, fill) as store, mounted(trial, store, memory_mib=MEMORY_MIB) as mount:
        store.counts()
        started = time.monotonic()
        command = ["find", mount.path, "-type", "f", "-printf", r"%P %s\n"]
        found = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        seconds, requests = time.monotonic() - started, store.counts()["requests"]
        lines, expected = found.splitlines(), {f"{key} {size}" for key, size in keys()}
        yield Check(
            "names and sizes found",
            f"{len(lines):,} in {seconds:.0f} s, with {requests:,} requests",
            f"{len(expected):,}",
            len(lines) == len(expected),
        )
        yield Check.none("wrong or missing", list(expected.symmetric_difference(lines)))
        yield mount.memory_check()
        yield mount.log_check()


@scenario
def view_paths(trial: Trial) -> Iterator[Check]:
    """100,000 distinct view paths, each read once."""
    count, side, chunk = trial.size(100_000, 150), 512, 64
    values = pattern.words(0, 0, pattern.places(side * side)).reshape(side, side)
    corners = Random(trial.seed).sample(range(side * side), count)

    def fill(put: Put) -> None:
        codecs = [pattern.LITTLE_ENDIAN]
        put("a/zarr.json", pattern.zarr_metadata(values.shape, [chunk, chunk], codecs))
        for y, x in np.ndindex(side // chunk, side // chunk):
            put(f"a/c/{y}/{x}", values[y * chunk :, x * chunk :][:chunk, :chunk].tobytes())

    # With a long TTL, nothing is let go of merely because it has expired.
    with (
        serve(trial, fill) as store,
        mounted(trial, store, "--ttl=3600", memory_mib=MEMORY_MIB) as mount,
    ):

        def is_right(number: int) -> bool:
            y, x = divmod(corners[number], side)
            part = values[y : y + 8, x : x + 8]
            view, expected = [
                ("", part),
                ("transpose=1,0", part.T),
                ("cast=uint16", part.astype(np.uint16)),
                ("downsample=8,8,max", part.max(keepdims=True)),
            ][number % 4]
            path = mount.path / f"a@/slice={y}:{y + 8},{x}:{x + 8}" / view / "data.npy"
            return np.array_equal(np.load(io.BytesIO(path.read_bytes())), expected)

        yield from in_threads(mount, "views read", count, is_right)
