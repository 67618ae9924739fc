"""Setting off each of `payloads` in a mount that has little memory."""

import errno
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts.scenarios.harness import MIB, Check, Trial, scenario
from scripts.scenarios.payloads import bombs as all_bombs
from scripts.scenarios.rig import OVERHEAD_MIB, mounted, serve

MEMORY_MIB = 64
CPU_SECONDS = 5
HARD_CAP = 4 << 30  # So that a bomb that does go off spares the machine.


@scenario
def bombs(trial: Trial) -> Iterator[Check]:
    """Decompression bombs, absurd shapes and deep nesting, in every format."""
    chosen = [bomb for bomb in all_bombs() if not (trial.short and bomb.slow)]
    accepted, crashed = [], []
    most_cpu = most_memory = (0.0, "")
    with serve(trial) as store, mounted(trial, store, "--ttl=0", memory_mib=MEMORY_MIB) as mount:
        resource.prlimit(mount.pid, resource.RLIMIT_DATA, (HARD_CAP, HARD_CAP))
        for number, bomb in enumerate(chosen):
            for count, (key, data) in enumerate(bomb.objects.items(), 1):
                store.put(f"{number}/{key}", data, bomb.gzipped and count == len(bomb.objects))
            Path(f"/proc/{mount.pid}/clear_refs").write_text("5")  # Restarts the peak.
            cpu, crashes = mount.cpu_seconds(), len(mount.crashes())
            outcome = _outcome(mount.path / str(number) / bomb.path)
            cpu, peak = mount.cpu_seconds() - cpu, mount.peak_rss() / MIB
            if not trial.short:
                print(f"  {bomb.name}: {outcome}, {cpu:.1f} s, {peak:.0f} MiB", file=sys.stderr)
            if outcome not in ("EIO", "EFBIG", "EINVAL") and not bomb.harmless:
                accepted.append(f"{bomb.name}: {outcome}")
            crashed += [f"{bomb.name}: {text}" for text in mount.crashes()[crashes:]]
            most_cpu = max(most_cpu, (cpu, bomb.name))
            most_memory = max(most_memory, (peak, bomb.name))
        store.put("sound", b"still here")
        yield Check.some("a read afterwards", (mount.path / "sound").read_bytes() == b"still here")
    yield Check.none(f"neither refused nor harmless, of {len(chosen)}", accepted)
    yield Check.none("internal errors", crashed)
    yield Check.under(f"most CPU ({most_cpu[1]})", most_cpu[0], CPU_SECONDS, "s", 1)
    what = f"peak RSS with `--memory {MEMORY_MIB}M` ({most_memory[1]})"
    yield Check.under(what, most_memory[0], MEMORY_MIB + OVERHEAD_MIB, "MiB")


def _outcome(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return f"{len(file.read(MIB))} bytes were read"
    except OSError as error:
        return errno.errorcode[error.errno or 0]
