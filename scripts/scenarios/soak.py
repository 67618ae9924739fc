"""Many readers for a long time, on a store that misbehaves in every way at once."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from statistics import median

from scripts.scenarios.crowd import Crowd
from scripts.scenarios.harness import MIB, Check, Trial, scenario
from scripts.scenarios.library import TTL, Library
from scripts.scenarios.rig import Mount, mounted, serve

TIMEOUT = 60
RSS_GROWTH = 24
KEPT_THREADS = 2 + 2 * (os.cpu_count() or 1)  # For the network and Python's own work; they stay.
POOLED = 170 + 16 + KEPT_THREADS  # The most requests in flight, and some that are just ending.
IDLE_SECONDS = 15  # An idle thread ends after 10.

Sample = tuple[float, int, int]


@scenario
def soak(trial: Trial) -> Iterator[Check]:
    """64 mixed readers under 503s, stalls, cut replies and replaced objects, for 30 minutes."""
    library = Library(trial.short)
    with serve(trial, library.fill) as store, mounted(trial, store, f"--ttl={TTL}") as mount:
        store.set(latency_ms=trial.size(30, 5), stream_mbps=100, fail=0.05, cut=0.05)
        store.set(pause=trial.size(0.01, 0.05), pause_seconds=trial.size(10, 0.5))
        samples, at_start = list[Sample](), sample(mount)
        crowd = Crowd(library, mount.path, trial.size(64, 16), trial.seed, trial.size(1.5, 0.1))
        started = time.monotonic()
        if trial.short:
            for _ in range(4):
                crowd.wait_for_reads(30)
                library.replace(store.put)
        while not trial.short and time.monotonic() < started + trial.soak_seconds:
            time.sleep(1)
            samples.append(now := sample(mount))
            if len(samples) % 3 == 0:
                library.replace(store.put)
            if len(samples) % 60 == 0:
                print("  {:.0f} MiB, {} threads, {} descriptors".format(*now), file=sys.stderr)
        tally, counts = crowd.stop(), store.counts()

        yield from tally.checks()
        yield Check.under("longest read", tally.longest, TIMEOUT, "s", 1)
        yield Check("`ESTALE` from replaced objects", f"{tally.counts['replaced']:,}")
        for what, key in ("503s", "failed"), ("cut replies", "cut"), ("stalled replies", "paused"):
            yield Check.some(what, counts[key])
        yield mount.memory_check()
        if not trial.short:
            load = mount.cpu_seconds() / (time.monotonic() - started)
            yield Check("the mount's CPU", f"{load:.2f} cores")
            yield from flatness(mount, samples, at_start)
        yield mount.log_check()


def flatness(mount: Mount, samples: list[Sample], at_start: Sample) -> Iterator[Check]:
    """Threads and connections are pools that follow the load, so they have a ceiling instead."""
    rss, threads, descriptors = zip(*samples, strict=True)
    early, late = quarters(rss)
    measured, target = f"{early:.0f}, {late:.0f} MiB", f"under {RSS_GROWTH} MiB more"
    yield Check("RSS, second and last quarter", measured, target, late - early < RSS_GROWTH)
    for name, series, first in ("threads", threads, 1), ("descriptors", descriptors, 2):
        yield Check(f"{name}, second and last quarter", "{:.0f}, {:.0f}".format(*quarters(series)))
        yield Check.under(f"most {name}", max(series), at_start[first] + POOLED)
    time.sleep(IDLE_SECONDS)
    yield Check.under("threads at rest afterwards", mount.threads(), at_start[1] + KEPT_THREADS)


def quarters(series: Sequence[float]) -> tuple[float, float]:
    """The medians of the second and the last. In the first, caches are still filling."""
    quarter = len(series) // 4
    return median(series[quarter : 2 * quarter]), median(series[-quarter:])


def sample(mount: Mount) -> Sample:
    return mount.rss() / MIB, mount.threads(), mount.descriptors()
