"""What the mount adapts by itself: the kernel's readahead, and the table of inodes."""

import math
import os
from pathlib import Path

import pyfuse3
import pytest

from arrayfs.core.cache.memory import MemoryCache
from arrayfs.core.stores.backend import ObjectInfo
from arrayfs.fusefs.bare import make_bare
from arrayfs.fusefs.inodes import ROOT, Inodes
from arrayfs.fusefs.plain import ObjectNode
from tests.support.daemons import needs_root


@needs_root
def test_readahead_is_wide_only_while_a_large_checkpoint_was_opened_last(local, mount):
    for name, size in ("a.safetensors", 1 << 30), ("a.bin", 1 << 30), ("b.safetensors", 9):
        with (local.root / name).open("wb") as file:
            file.truncate(size)
    mnt = mount(local)
    setting = Path(f"/sys/class/bdi/0:{os.minor(mnt.path.stat().st_dev)}/read_ahead_kb")
    usual = int(setting.read_text())
    wide = max(usual, 2048) if os.access(setting, os.W_OK) else usual
    for name in "a.safetensors", "a.bin", "a.safetensors", "b.safetensors":
        with (mnt / name).open("rb"):
            assert int(setting.read_text()) == (wide if name == "a.safetensors" else usual)


@pytest.mark.parametrize(("budget", "kept"), [(64 << 20, 44_000), (2 << 30, 50_000)])
def test_the_table_of_inodes_grows_at_the_cost_of_the_cache(budget, kept):
    evicted, cache = [], MemoryCache(budget)
    inodes = Inodes(None, evicted.append)
    inodes.borrow_from(cache)
    node = ObjectNode(None, "", ObjectInfo(0, "1", 0), math.inf)
    for number in range(50_000):
        inodes.reference(inodes.assign(inodes[ROOT], str(number), node))
    assert [inode.name for inode in evicted] == list(map(str, range(50_000 - kept)))
    assert cache.used == (kept - 40_000) * 1024


def test_the_installed_pyfuse3_can_list_a_name_without_an_inode():
    attributes = pyfuse3.EntryAttributes()
    attributes.st_ino = 7
    assert make_bare(attributes)
