"""Many readers of a `Library` at once: threads, in a few processes."""

import errno
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

from scripts.benchmarks.timing import Failed
from scripts.scenarios.harness import FORK, PATIENCE, Check, fork, wait_for
from scripts.scenarios.library import Library, Replaced

THREADS = 8


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    """Of "reads", "bytes" and "replaced"."""
    errors: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    longest: float = 0

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.errors += other.errors
        self.wrong += other.wrong
        self.longest = max(self.longest, other.longest)

    def checks(self, errors_expected: bool = False) -> list[Check]:
        reads, size = self.counts["reads"], self.counts["bytes"] / 1e6
        checks = [
            Check("reads checked", f"{reads:,}, of {size:,.0f} MB", "some", reads > 0),
            Check.none("wrong answers", self.wrong),
        ]
        return checks if errors_expected else [*checks, Check.none("failed reads", self.errors)]


class Crowd:
    """Each reader waits about `pause` seconds between reads, and longer after an error."""

    def __init__(
        self, library: Library, root: Path, readers: int, seed: object, pause: float = 0
    ) -> None:
        self._library, self._root, self._seed, self._pause = library, root, seed, pause
        self._stopping = FORK.RawValue("b", False)
        self._done = FORK.RawArray("q", readers)
        self._groups = [
            fork(lambda pipe, first=first: self._run(range(readers)[first:][:THREADS], pipe))
            for first in range(0, readers, THREADS)
        ]

    def wait_for_reads(self, count: int) -> None:
        goal = sum(self._done) + count
        wait_for(lambda: sum(self._done) >= goal, "the readers")

    def stop(self) -> Tally:
        self._stopping.value = True
        total = Tally()
        for process, pipe in self._groups:
            if not pipe.poll(PATIENCE):
                raise Failed("a reader hangs")
            total.add(pipe.recv())
            process.join()
        return total

    def kill(self) -> float:
        """The seconds until all have gone. The kernel keeps a process until its read has ended."""
        for process, _ in self._groups:
            process.kill()
        return wait_for(lambda: not any(p.is_alive() for p, _ in self._groups), "killed readers")

    def _run(self, readers: range, pipe: Connection) -> None:
        tallies = {reader: Tally() for reader in readers}
        threads = [threading.Thread(target=self._read, args=each) for each in tallies.items()]
        for thread in threads:
            thread.start()
        total = Tally()
        for thread, tally in zip(threads, tallies.values(), strict=True):
            thread.join()
            total.add(tally)
        pipe.send(total)

    def _read(self, reader: int, tally: Tally) -> None:
        random, readings = Random(f"{self._seed} {reader}"), self._library.readings
        while not self._stopping.value:
            # In turn at first, so that even a short run has every kind.
            done = self._done[reader]
            reading = (
                random.choice(readings)
                if done > 2
                else readings[(3 * reader + done) % len(readings)]
            )
            started = time.monotonic()
            try:
                tally.counts.update(reads=1, bytes=reading(self._root, random))
            except Replaced:
                tally.counts["replaced"] += 1
            except OSError as error:
                tally.errors.append(
                    f"{errno.errorcode.get(error.errno or 0)} in {reading.__name__}"
                )
                time.sleep(0.05)
            except Exception as error:
                tally.wrong.append(f"{reading.__name__}: {type(error).__name__}: {error}")
            tally.longest = max(tally.longest, time.monotonic() - started)
            self._done[reader] += 1
            time.sleep(random.uniform(0, 2 * self._pause))
