"""Timed readers, each in a process of its own so that it starts with no cache or connection."""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from isal import isal_zlib

from scripts.benchmarks.cpu import Cpu, cpu_of

T = TypeVar("T")

READER_TIMEOUT = 600

# In a reader's process: the mount whose CPU counts, if any, and what the last `timed` work used.
_mount_pid: int | None = None
_used: Cpu | None = None


class Failed(Exception):
    """A case has no figures: a result was wrong, or something crashed or hung."""


@dataclass(frozen=True)
class Reading:
    seconds: float
    checksum: str

    def check(self, expected: str) -> None:
        if self.checksum != expected:
            raise Failed(f"wrong result: got {self.checksum}; expected {expected}")


def checksum(data: Any) -> str:
    return checksum_parts([data])


def checksum_parts(parts: Iterable[Any]) -> str:
    """The length and CRC-32 of C-contiguous buffers, joined."""
    length = crc = 0
    for part in parts:
        length += memoryview(part).nbytes
        crc = isal_zlib.crc32(part, crc)
    return f"{length} bytes, CRC {crc:08x}"


def proc_bytes(path: str, field: str) -> int:
    """A field given in kB by /proc/meminfo or /proc/PID/status."""
    return int(Path(path).read_text().partition(f"{field}:")[2].split()[0]) * 1024


def room_for(result: int) -> int:
    """The memory to touch for a result, its copy in the page cache, and a mount's own 2 GiB."""
    return 2 * result + (2 << 30)


def timed(work: Callable[[], T], touch: int = room_for(1 << 30)) -> tuple[float, T]:
    global _used
    # Some virtual machines take back free pages within seconds, and the first touch of such a
    # page is 40 times slower than the next. Pay for that before the clock starts.
    np.ones(min(touch, proc_bytes("/proc/meminfo", "MemAvailable") // 2), np.uint8)
    before = cpu_of(_mount_pid)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    _used = cpu_of(_mount_pid).since(before)
    return seconds, result


def in_fresh_process(reader: Callable[[], T], mount: int | None = None) -> tuple[T, Cpu | None]:
    """Run `reader`, which must be a module-level function or a `partial` of one.

    Also gives the CPU that the process `mount`, or else the reader, used in the last `timed` work.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(reader, mount, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(READER_TIMEOUT):
            raise Failed(f"the reader did not finish in {READER_TIMEOUT} s")
        return receiver.recv()
    except EOFError:
        raise Failed("the reader crashed; its traceback is above") from None
    finally:
        receiver.close()
        process.kill()
        # A reader that waits on a hung mount dies only once the mount is stopped.
        process.join(5)


def _send(reader: Callable[[], object], mount: int | None, sender: Connection) -> None:
    global _mount_pid
    _mount_pid = mount
    result = reader()
    sender.send((result, _used))
