"""Things that end or break under readers: the mount, other readers, and the cache's disk."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random

from scripts.benchmarks.servers import arrayfs_program
from scripts.scenarios.crowd import Crowd, Tally
from scripts.scenarios.harness import MIB, PATIENCE, Check, Trial, mount_points, scenario, wait_for
from scripts.scenarios.library import TTL, Library
from scripts.scenarios.rig import mounted, serve

PROMPT_SECONDS = 20


def read_for_a_while(trial: Trial, library: Library, root: Path, seed: object) -> Tally:
    crowd = Crowd(library, root, trial.size(16, 4), f"{trial.seed} {seed}")
    crowd.wait_for_reads(trial.size(100, 16))
    return crowd.stop()


@scenario
def kill_mount(trial: Trial) -> Iterator[Check]:
    """`kill -9` of a mount that is filling its disk cache, 20 times; the next uses that cache."""
    library, random, rounds = Library(trial.short), Random(trial.seed), trial.size(20, 1)
    flags = f"--ttl={TTL}", f"--cache-dir={trial.folder}/cache", "--cache-size=200M"
    during, after, slowest = Tally(), Tally(), 0.0
    with serve(trial, library.fill) as store:
        store.set(latency_ms=5)
        for turn in range(rounds + 1):
            with mounted(trial, store, *flags) as mount:
                if turn:
                    after.add(read_for_a_while(trial, library, mount.path, turn))
                if turn < rounds:
                    crowd = Crowd(library, mount.path, trial.size(16, 4), (trial.seed, turn))
                    crowd.wait_for_reads(random.randint(5, trial.size(100, 20)))
                    mount.kill()
                    killed = time.monotonic()
                    during.add(crowd.stop())
                    slowest = max(slowest, time.monotonic() - killed)
    yield Check.some(f"reads that failed at {rounds} kills", len(during.errors))
    yield Check.none("wrong answers at a kill", during.wrong)
    yield Check.under("readers freed after", slowest, PROMPT_SECONDS, "s", 1)
    yield from after.checks()
    yield mount.log_check()


@scenario
def kill_readers(trial: Trial) -> Iterator[Check]:
    """`kill -9` of 16 readers in mid-read, 50 times, beside others that go on."""
    library, random, rounds = Library(trial.short), Random(trial.seed), trial.size(50, 3)
    with serve(trial, library.fill) as store, mounted(trial, store, f"--ttl={TTL}") as mount:
        store.set(latency_ms=30, stream_mbps=100)
        others, slowest = Crowd(library, mount.path, 4, trial.seed, pause=0.1), 0.0
        for turn in range(rounds):
            victims = Crowd(library, mount.path, trial.size(16, 4), (trial.seed, turn))
            victims.wait_for_reads(random.randint(1, trial.size(30, 5)))
            slowest = max(slowest, victims.kill())
        others.wait_for_reads(8)
        yield from others.stop().checks()
        yield Check.under("killed readers gone after", slowest, PROMPT_SECONDS, "s", 1)
        quiet = wait_for(lambda: time.sleep(0.3) or not store.counts(), "the fetching to end")
        yield Check.under("fetching for them ended after", quiet, PROMPT_SECONDS, "s", 1)
        yield mount.memory_check()
        subprocess.run(["umount", mount.path], check=True)  # It is busy if any file is left open.
        yield mount.log_check()


@scenario
def full_cache_disk(trial: Trial) -> Iterator[Check]:
    """A cache disk that is smaller than `--cache-size`, and that others fill and empty."""
    library, disk, size = Library(trial.short), trial.folder / "disk", trial.size(64, 4) * MIB
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", disk], check=True)
    flags = f"--ttl={TTL}", f"--cache-dir={disk}/cache", "--cache-size=10G"
    with serve(trial, library.fill) as store:
        with mounted(trial, store, *flags, memory_mib=32) as mount:
            crowd = Crowd(library, mount.path, trial.size(16, 4), trial.seed)
            for _ in range(trial.size(10, 1)):
                crowd.wait_for_reads(trial.size(50, 8))
                with suppress(OSError):
                    (disk / "filler").write_bytes(bytes(size))
                library.replace(store.put)
                crowd.wait_for_reads(trial.size(100, 16))
                (disk / "filler").unlink(missing_ok=True)
            tally = crowd.stop()
            yield mount.memory_check()
        if not trial.short:
            with suppress(OSError):
                (disk / "filler").write_bytes(bytes(size))
            with mounted(trial, store, *flags) as mount:  # It starts on a disk that is full.
                tally.add(read_for_a_while(trial, library, mount.path, "again"))
    yield from tally.checks()
    warnings = [line for line in mount.log.read_text().splitlines() if "cache" in line]
    yield Check.some("warnings in the log", len(warnings))
    yield mount.log_check()


@scenario
def unmount(trial: Trial) -> Iterator[Check]:
    """Ending a mount under load, in every way, also while the store is silent."""
    library, random = Library(trial.short), Random(trial.seed)
    ways = [
        (way, silent)
        for silent in (False, True)
        for way in ("SIGTERM", "arrayfs unmount --lazy", "fusermount3 -uz", "umount --force --lazy")
    ]
    tally, slowest, faults = Tally(), 0.0, list[str]()
    with serve(trial, library.fill) as store:
        for way, silent in trial.size(ways * 2, [ways[4]]):
            store.set(latency_ms=30, stall=False)
            with mounted(trial, store, f"--ttl={TTL}", "--timeout=5") as mount:
                crowd = Crowd(library, mount.path, trial.size(32, 8), random.random())
                crowd.wait_for_reads(random.randint(10, trial.size(100, 20)))
                store.set(stall=silent)
                started = time.monotonic()
                if way == "SIGTERM":
                    mount.process.terminate()
                else:
                    program, *words = way.split()
                    command = arrayfs_program() if program == "arrayfs" else [program]
                    subprocess.run([*command, *words, mount.path], check=True, timeout=PATIENCE)
                status = mount.process.wait(PATIENCE)
                tally.add(crowd.stop())
                slowest = max(slowest, time.monotonic() - started)
                if status or mount_points(mount.path):
                    faults.append(f"{way}: status {status}, mounts {mount_points(mount.path)}")
    yield from tally.checks(errors_expected=True)
    yield Check.none("unclean ends", faults)
    yield Check.under("the process and its readers ended after", slowest, PROMPT_SECONDS, "s", 1)
    yield mount.log_check()
