"""Programs that check a file system for themselves. A second mount reads what the first wrote."""

import json
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from scripts.benchmarks.timing import Failed
from scripts.scenarios.harness import Check, Trial, scenario
from scripts.scenarios.outsider import empty_store
from scripts.scenarios.rig import mounted

FIO_JOBS = {
    "sequential": ["--rw=write", "--bs=1M"],
    "random": ["--rw=randwrite", "--bsrange=512-128k", "--fsync=200"],
    "mixed": ["--rw=randrw", "--bs=16k", "--verify_backlog=64"],
    "mapped": ["--rw=randwrite", "--bs=64k", "--ioengine=mmap"],
    "direct": ["--rw=randwrite", "--bs=256k", "--direct=1"],
}


def call(trial: Trial, *command: object) -> tuple[str, list[str]]:
    """Its output, and its complaints if it failed."""
    if not shutil.which(str(command[0])):
        raise Failed(f"{command[0]} is not installed: run scripts/setup --dev")
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=trial.folder, capture_output=True, text=True)
    said = f"{result.stderr}{result.stdout}".splitlines() or [f"status {result.returncode}"]
    return result.stdout, said if result.returncode else []


@scenario
def fio(trial: Trial) -> Iterator[Check]:
    """Five fio jobs at once with CRC verification, then verified again on a new mount."""
    command = ["fio", f"--directory={trial.folder}/mnt", f"--size={trial.size(64, 2)}M"]
    command += ["--verify=crc32c", "--verify_fatal=1", f"--randseed={trial.seed + 1}"]
    command += ["--thread", "--output-format=json"]
    for kind in trial.size(["GCS", "local"], ["GCS"]):
        with empty_store(trial, kind) as store:
            for phase, flags in ("written", []), ("on a new mount", ["--verify_only"]):
                # The reads of a mixed job are no part of what `--verify_only` could replay.
                names = [name for name in FIO_JOBS if not (flags and name == "mixed")]
                jobs = [word for name in names for word in (f"--name={name}", *FIO_JOBS[name])]
                with mounted(trial, store, "--allow-writes") as mount:
                    report, complaints = call(trial, *command, *flags, *jobs)
                    yield Check.none(f"{kind}, {phase}: fio's errors", complaints)
                    if complaints:
                        return
                    done = json.loads(report[report.index("{") :])["jobs"]
                    verified = sum(job["read"]["io_bytes"] for job in done) >> 20
                    yield Check.some(f"{kind}, {phase}: MiB read back", verified)
    yield mount.log_check()


@scenario
def rsync(trial: Trial) -> Iterator[Check]:
    """Python's standard library in with rsync, changed, synced again, compared and copied out."""
    tree, copy = trial.folder / "tree", trial.folder / "mnt/tree"
    source = Path(sysconfig.get_path("stdlib"), trial.size("", "json"))
    unwanted = shutil.ignore_patterns("site-packages", "dist-packages", "test", "config-*")
    shutil.copytree(source, tree, ignore=unwanted, ignore_dangling_symlinks=True)
    for kind in trial.size(["GCS", "local"], ["GCS"]):
        with empty_store(trial, kind) as store:
            with mounted(trial, store, "--allow-writes") as mount:
                faults = call(trial, "rsync", "-a", f"{tree}/", copy)[1]
                faults += call(trial, "diff", "-r", tree, copy)[1]
                files = _change_some(tree)
                faults += call(trial, "rsync", "-a", "--delete", f"{tree}/", copy)[1]
                faults += call(trial, "diff", "-r", tree, copy)[1]
                yield mount.memory_check()
            with mounted(trial, store) as mount:
                faults += call(trial, "diff", "-r", tree, copy)[1]
                faults += call(trial, "rsync", "-a", f"{copy}/", trial.folder / kind)[1]
                faults += call(trial, "diff", "-r", tree, trial.folder / kind)[1]
        size = sum(file.stat().st_size for file in files) / 1e6
        yield Check.none(f"{kind}: differences in {len(files):,} files of {size:,.0f} MB", faults)
    yield mount.log_check()


def _change_some(tree: Path) -> list[Path]:
    """The files that remain."""
    files = sorted(filter(Path.is_file, tree.rglob("*")))
    for file in files[::5]:
        file.write_bytes(file.read_bytes()[::-1] + b"more")
    for file in files[1::20]:
        os.unlink(file)
    return list(filter(Path.exists, files))
