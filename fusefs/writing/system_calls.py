"""Telling a program that reads a link from one that opens a path through it.

The kernel asks for both alike. What tells them apart is the system call that the thread waits in.
"""

import platform
import time
from pathlib import Path

_READLINK_CALLS = {
    "x86_64": {89, 267},
    "aarch64": {78},
    "riscv64": {78},
    "ppc64le": {85, 296},
}.get(platform.machine())
_TIMEOUT_SECONDS = 2


def is_following(pid: int) -> bool:
    """Whether the thread `pid` is known to wait in a call other than `readlink`. Blocks."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while _READLINK_CALLS and time.monotonic() < deadline:
        try:
            call = Path(f"/proc/{pid}/syscall").read_text().split()[0]
        except OSError:  # It needs the right to trace the thread.
            break
        if call != "running":
            return int(call) not in _READLINK_CALLS
        time.sleep(0.001)  # It has sent its request, and has yet to fall asleep.
    return False
