"""What a scenario is written with, and running one so that nothing of it can hang or remain."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self, TypeVar

from scripts.benchmarks.timing import Failed

T = TypeVar("T")

MIB = 1 << 20
PATIENCE = 60  # Seconds for anything that should be quick, on a busy machine.
DEADLINE, SHORT_DEADLINE = 3600, 100
PR_SET_PDEATHSIG = 1
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Check:
    what: str
    measured: str
    target: str = ""
    """Empty for a figure that is only reported."""
    passed: bool = True

    @property
    def verdict(self) -> str:
        return "FAILED" if not self.passed else "met" if self.target else ""

    def of(self, case: str) -> Self:
        """For a scenario that makes the same check in several cases."""
        return replace(self, what=f"{case}: {self.what}")

    @classmethod
    def under(cls, what: str, value: float, limit: float, unit: str = "", digits: int = 0) -> Self:
        return cls(what, f"{value:,.{digits}f} {unit}", f"under {limit:,g} {unit}", value < limit)

    @classmethod
    def some(cls, what: str, count: int) -> Self:
        """For what must have happened if the other checks are to mean anything."""
        return cls(what, f"{count:,}", "some", count > 0)

    @classmethod
    def none(cls, what: str, found: Sequence[str]) -> Self:
        for line in found[:20]:
            print(f"  {what}: {line}", file=sys.stderr)
        first = f", first: {found[0][:300]}" if found else ""
        return cls(what, f"{len(found):,}{first}", "none", not found)


@dataclass(frozen=True)
class Trial:
    folder: Path
    """Empty at first, and removed afterwards."""
    seed: int
    short: bool
    soak_seconds: float

    def size(self, full: T, short: T) -> T:
        return short if self.short else full


Scenario = Callable[[Trial], Iterable[Check]]
SCENARIOS: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    """Register a scenario under its function's name. `--list` shows its docstring's first line."""
    SCENARIOS[function.__name__.replace("_", "-")] = function
    return function


def wait_for(condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> float:
    """How long it took."""
    started = time.monotonic()
    while not condition():
        if time.monotonic() > started + seconds:
            raise Failed(f"gave up waiting for {what} after {seconds:g} s")
        time.sleep(0.01)
    return time.monotonic() - started


def fork(work: Callable[[Connection], object]) -> tuple[BaseProcess, Connection]:
    """Run `work` in a process that dies with this thread. Gives our end of a pipe to it."""
    ours, theirs = FORK.Pipe()

    def start() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        ours.close()
        work(theirs)

    process = FORK.Process(target=start)
    process.start()
    theirs.close()
    return process, ours


def mount_points(folder: Path) -> list[str]:
    """At or under `folder`. Unlike a stat, this cannot hang on a broken mount."""
    lines = Path("/proc/self/mounts").read_text().splitlines()
    points = (line.split()[1].replace("\\040", " ") for line in lines)
    return [point for point in points if Path(point).is_relative_to(folder)]


def run(name: str, seed: int, short: bool, soak_seconds: float) -> list[Check]:
    print(name, file=sys.stderr)
    allowed = SHORT_DEADLINE if short else DEADLINE + soak_seconds * (name == "soak")
    started, checks = time.monotonic(), list[Check]()
    with tempfile.TemporaryDirectory(prefix="arrayfs-stress-") as temporary:
        trial = Trial(Path(temporary).resolve(), seed, short, soak_seconds)
        process, pipe = fork(lambda pipe: _play(SCENARIOS[name], trial, pipe))
        try:
            while pipe.poll(max(0, started + allowed - time.monotonic())):
                if (check := pipe.recv()) is None:
                    break
                print(f"  {check.what}: {check.measured} {check.verdict}", file=sys.stderr)
                checks.append(check)
            else:
                checks.append(Check("its end", "it hangs", f"within {allowed:g} s", False))
        except EOFError:
            checks.append(Check("its end", "it crashed", "reached", False))
        finally:
            # The whole group: a process that waits on a hung mount dies only with that mount.
            with suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join(PATIENCE)
            for point in reversed(mount_points(trial.folder)):
                subprocess.run(["umount", "--lazy", "--no-canonicalize", point], timeout=PATIENCE)
    print(f"  took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return checks


def _play(function: Scenario, trial: Trial, pipe: Connection) -> None:
    os.setpgid(0, 0)
    os.environ["XDG_STATE_HOME"] = str(trial.folder / "state")
    try:
        for check in function(trial):
            pipe.send(check)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Check("its end", f"{type(error).__name__}: {error}"[:300], "reached", False))
    pipe.send(None)
