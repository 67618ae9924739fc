"""The CPU time of a process, by thread."""

import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

LOOP = "event loop"
# The Python API runs its event loop on the thread of this name. A mount uses its main thread.
ENGINE_THREAD = "arrayfs engine"


@dataclass(frozen=True)
class Cpu:
    """Seconds in user space and in the kernel."""

    process: float
    # By `LOOP`, by the name of a pool of native threads, or "other". Ended threads are left out.
    threads: dict[str, float]

    @property
    def loop(self) -> float:
        return self.threads.get(LOOP, 0)

    def since(self, before: Self) -> "Cpu":
        threads = Counter(self.threads) - Counter(before.threads)
        return Cpu(self.process - before.process, dict(threads))

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {spent:.2f}" for name, spent in sorted(self.threads.items()))
        return f"{self.process:.2f} s CPU ({parts})"


def cpu_of(mount: int | None) -> Cpu:
    """What the mount with this process id has used so far, or else this process."""
    engines = (each.native_id for each in threading.enumerate() if each.name == ENGINE_THREAD)
    loop = mount or next(engines, None)
    process = Path("/proc", str(mount or "self"))
    if (process / "comm").read_text().strip() == "gcsfuse":
        loop = None  # Go spreads its work over all of its threads.
    threads: Counter[str] = Counter()
    for task in (process / "task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # A thread may end at any time.
            name = (task / "comm").read_text().strip()
            pool = name if name.startswith("arrayfs-") else "other"
            # This counts nanoseconds, where `stat` has only hundredths of a second.
            seconds = int((task / "schedstat").read_text().split()[0]) / 1e9
            threads[LOOP if int(task.name) == loop else pool] += seconds
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return Cpu((int(user) + int(system)) / os.sysconf("SC_CLK_TCK"), dict(threads))
