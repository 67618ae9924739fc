"""Many readers for a long time, on a store that misbehaves in every way at once."""

import sys
import time
from collections.abc import Iterator
from statistics import median

from scripts.scenarios.crowd import Crowd
from scripts.scenarios.harness import MIB, Check, Trial, scenario
from scripts.scenarios.library import TTL, Library
from scripts.scenarios.rig import mounted, serve

TIMEOUT = 60
GROWTH = {"RSS": (24, "MiB"), "threads": (16, ""), "descriptors": (32, "")}


@scenario
def soak(trial: Trial) -> Iterator[Check]:
    """64 mixed readers under 503s, stalls, cut replies and replaced objects, for 30 minutes."""
    library = Library(trial.short)
    with serve(trial, library.fill) as store, mounted(trial, store, f"--ttl={TTL}") as mount:
        store.set(latency_ms=trial.size(30, 5), stream_mbps=100, fail=0.05, cut=0.05)
        store.set(pause=trial.size(0.01, 0.05), pause_seconds=trial.size(10, 0.5))
        crowd = Crowd(library, mount.path, trial.size(64, 16), trial.seed, trial.size(1.5, 0.1))
        samples: dict[str, list[float]] = {name: [] for name in GROWTH}
        started = time.monotonic()
        if trial.short:
            for _ in range(4):
                crowd.wait_for_reads(30)
                library.replace(store.put)
        while not trial.short and time.monotonic() < started + trial.soak_seconds:
            time.sleep(1)
            now = mount.rss() / MIB, mount.threads(), mount.descriptors()
            for series, value in zip(samples.values(), now, strict=True):
                series.append(value)
            if len(samples["RSS"]) % 3 == 0:
                library.replace(store.put)
            if len(samples["RSS"]) % 60 == 0:
                print("  {:.0f} MiB, {} threads, {} descriptors".format(*now), file=sys.stderr)
        tally, counts = crowd.stop(), store.counts()

        yield from tally.checks()
        yield Check.under("longest read", tally.longest, TIMEOUT, "s", 1)
        yield Check("`ESTALE` from replaced objects", f"{tally.counts['replaced']:,}")
        for what, key in ("503s", "failed"), ("cut replies", "cut"), ("stalled replies", "paused"):
            yield Check.some(what, counts[key])
        yield mount.memory_check()
        if not trial.short:
            yield from (flat(name, series) for name, series in samples.items())
            load = mount.cpu_seconds() / (time.monotonic() - started)
            yield Check("the mount's CPU", f"{load:.2f} cores")
        yield mount.log_check()


def flat(name: str, series: list[float]) -> Check:
    """The last quarter against the second: in the first, caches and pools are still filling."""
    quarter, (allowed, unit) = len(series) // 4, GROWTH[name]
    early, late = median(series[quarter : 2 * quarter]), median(series[-quarter:])
    return Check(
        f"{name}, second and last quarter",
        f"{early:.0f}, {late:.0f} {unit}",
        f"under {allowed} {unit} more",
        late - early < allowed,
    )
