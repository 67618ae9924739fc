"""How much memory and how many cores an engine gets."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from arrayfs.core.base.limits import GiB, MiB

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", re.IGNORECASE)
_LEAST_MEMORY = 16 * MiB
_LEAST_CACHE_SIZE = 2 * MiB
DEFAULT_CACHE_SIZE = 10 * GiB
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = "/sys/fs/cgroup"


def parse_size(text: str) -> int:
    """`512M`, `1.5G`, `4GiB` or plain bytes, in powers of 1024."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError("write a size such as 512M or 4G")
    return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))


def parse_memory(text: str) -> int:
    if (size := parse_size(text)) < _LEAST_MEMORY:
        raise ValueError("at least 16M is needed")
    return size


def parse_cache_size(text: str) -> int:
    if not _LEAST_CACHE_SIZE <= (size := parse_size(text)) < 1 << 62:
        raise ValueError("at least 2M is needed" if size < GiB else "no disk is that large")
    return size


def default_memory() -> int:
    """2G, or a quarter of what the machine or our cgroup has if that is less."""
    available = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    available += [size for (size,) in _cgroup_limits(["memory.max"], ["memory.limit_in_bytes"])]
    return max(_LEAST_MEMORY, min(2 * GiB, min(available) // 4))


def usable_cores() -> int:
    """How many cores our affinity allows, and the quotas of our cgroup."""
    quotas = _cgroup_limits(["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    allowed = [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return min([len(os.sched_getaffinity(0)), *allowed])


def _cgroup_limits(names: list[str], names_in_v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for our cgroup and each one above it that sets a limit."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group), *Path(group).parents):
                folder = Path(f"{_CGROUPS}/{controllers}{level}")
                with suppress(OSError, ValueError):
                    files = [folder / name for name in (names_in_v1 if controllers else names)]
                    yield [int(word) for file in files for word in file.read_text().split()]
