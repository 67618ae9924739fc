"""The library and the viewer, which have a budget as a mount does."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from PIL import Image

from scripts.benchmarks import servers
from scripts.benchmarks.timing import proc_bytes
from scripts.scenarios import pattern
from scripts.scenarios.budget import LISTINGS, file_names, make_folders
from scripts.scenarios.harness import MIB, Check, Trial, scenario
from scripts.scenarios.memory import MEMORY_MIB
from scripts.scenarios.rig import BUCKET, Put, memory_check, serve

CLIENTS = 48
SECONDS = 600  # A request may wait for all the others.

USER_PROGRAM = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
import arrayfs

endpoint, threads, *reads = json.load(sys.stdin)

def total(read):
    url, start, stop = read
    return int(arrayfs.open(url, endpoint=endpoint, anonymous=True)[start:stop].read().sum())

with ThreadPoolExecutor(threads) as pool:
    totals = list(pool.map(total, reads))
status = dict(line.split(":") for line in open("/proc/self/status"))
peak = int(status["VmHWM"].split()[0]) << 10
print(json.dumps([totals, peak, len(os.listdir("/proc/self/fd"))]))
"""


@scenario
def library_memory(trial: Trial) -> Iterator[Check]:
    """From Python: 5,000 arrays in as many folders in turn; one of 2 GiB, in parts."""
    arrays, chunks = trial.size((5000, 512), (40, 8))
    small, large = pattern.content(0, 64 << 10), pattern.content(1, 4 * MIB)

    def fill(put: Put) -> None:
        def put_array(name: str, chunk: bytes, count: int) -> None:
            size, codecs = len(chunk), [pattern.LITTLE_ENDIAN]
            put(f"{name}/zarr.json", pattern.zarr_metadata([count * size], [size], codecs, "uint8"))
            for number in range(count):
                put(f"{name}/c/{number}", chunk)

        put_array("large", large, chunks)
        for number in range(arrays):
            put_array(f"{number}/a", small, 1)

    in_turn = [(f"gs://{BUCKET}/{number}/a", 0, len(small)) for number in range(arrays)]
    at_once = [(f"gs://{BUCKET}/large", n * 4 * MIB, n * 4 * MIB + MIB) for n in range(chunks)]
    parts = [(f"gs://{BUCKET}/large", n * 4 * MIB, (n + 8) * 4 * MIB) for n in range(0, chunks, 8)]
    with serve(trial, fill) as store:
        for what, threads, reads, data in [
            ("many arrays", 1, in_turn, small),
            ("many threads", 16, at_once, large[:MIB]),
            ("large reads", 1, parts, large * 8),
        ]:
            result = subprocess.run(
                [sys.executable, "-P", "-c", USER_PROGRAM],
                input=json.dumps([store.url, threads, *reads]).encode(),
                env=os.environ | {"ARRAYFS_MEMORY": f"{MEMORY_MIB}M"},
                stdout=subprocess.PIPE,
                check=True,
            )
            totals, peak, descriptors = json.loads(result.stdout)
            wrong = [str(total) for total in set(totals) - {sum(data)}]
            yield Check.none("wrong sums", wrong).of(what)
            yield memory_check(peak, MEMORY_MIB).of(what)
            yield Check.under("descriptors", descriptors, 200).of(what)


@scenario
def viewer_memory(trial: Trial) -> Iterator[Check]:
    """48 clients of the viewer at once: large pictures, planes, downloads and folders."""
    side, names, file_mib = trial.size((4000, 200_000, 256), (200, 1200, 1))
    clients, root = trial.size(CLIENTS, 4), trial.folder / "source"
    make_folders(root, file_names(names), LISTINGS)
    noise = np.random.default_rng(trial.seed).integers(0, 256, (side * 3 // 4, side, 3), np.uint8)
    Image.fromarray(noise).save(root / "photo.jpg", quality=95)
    Image.fromarray(noise).save(root / "scan.png", compress_level=0)
    with (root / "large").open("wb") as file:
        file.truncate(file_mib * MIB)
    (root / "a").mkdir()
    metadata = pattern.zarr_metadata([clients, side, side], [1, 500, 500], [pattern.LITTLE_ENDIAN])
    (root / "a/zarr.json").write_bytes(metadata.replace(b"uint64", b"uint8"))

    for what, path in {
        "photos": "picture/photo.jpg?side=512",
        "scans": "picture/scan.png?side=512",
        "planes": "plane/a@/slice={number}",
        "downloads": "files/large",
        "array downloads": "files/a@/slice={number}/data.npy",
        "folders": "entries/{folder}?start=1000",
    }.items():
        with _viewing(root) as (address, pid):
            paths = [path.format(number=n, folder=n % LISTINGS) for n in range(clients)]
            sizes = _fetch_slowly([address + each for each in paths])
            yield Check.some("bytes in the shortest reply", min(sizes)).of(what)
            yield memory_check(proc_bytes(f"/proc/{pid}/status", "VmHWM"), MEMORY_MIB).of(what)


@contextmanager
def _viewing(root: Path) -> Iterator[tuple[str, int]]:
    command = [*servers.arrayfs_program(), "view", f"--memory={MEMORY_MIB}M", "--port=0", str(root)]
    with servers.running(command, subprocess.PIPE, subprocess.DEVNULL) as process:
        assert process.stdout
        yield process.stdout.readline().decode().strip(), process.pid


def _fetch_slowly(urls: Sequence[str]) -> list[int]:
    """All at once, by clients that pause before they take the body. Gives the sizes."""

    def fetch(url: str) -> int:
        with urlopen(url, timeout=SECONDS) as reply:
            time.sleep(0.2)
            return sum(map(len, iter(lambda: reply.read(MIB), b"")))

    with ThreadPoolExecutor(len(urls)) as pool:
        return list(pool.map(fetch, urls))
