"""How much memory an engine gets."""

import os
import re
from contextlib import suppress
from pathlib import Path

from arrayfs.core.base.limits import GiB, MiB

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])i?)?B?", re.IGNORECASE)
_LEAST_MEMORY = 16 * MiB
_LEAST_CACHE_SIZE = 2 * MiB
DEFAULT_CACHE_SIZE = 10 * GiB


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
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    available.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{level}", name).read_text())
                    )
    return max(_LEAST_MEMORY, min(2 * GiB, min(available) // 4))
