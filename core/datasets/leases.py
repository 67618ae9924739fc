"""Leases keep `gc` and writers apart.

Each writes its own lease and then lists those of the others, so of two that overlap at least one
sees the other. `gc` then gives way; a writer waits.
"""

import hashlib
import logging
import os
import re
import time
from contextlib import aclosing, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import trio

from arrayfs.core.base.errors import ArrayfsError, Changed
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.datasets.documents import FORMAT_VERSION, timestamp
from arrayfs.core.io.folder import Folder
from arrayfs.core.stores.backend import Condition

log = logging.getLogger(__name__)

LEASES = "leases"
WRITER, COLLECTOR = "write", "gc"
RENEWAL_SECONDS = 60
EXPIRY_SECONDS = 600
_POLL_SECONDS = 0.25
_NAME = re.compile(r"(write|gc)-([0-9a-f]{16})-([0-9]{1,9})-([0-9]+)-[0-9a-f]+\.json")


class OtherLease(NamedTuple):
    name: str
    kind: str
    is_alive: bool


@cache
def _machine() -> str:
    """Names this boot and PID namespace: processes that share it can check each other's PIDs."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
        space = os.readlink("/proc/self/ns/pid").encode()
    except OSError:
        return os.urandom(8).hex()
    return hashlib.sha256(boot + space + os.uname().nodename.encode()).hexdigest()[:16]


def _started(pid: int) -> int | None:
    """When that process began; 0 if that is hidden, and None if it has ended."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else int(fields[19])
    except (OSError, IndexError):
        return 0


class Lease:
    def __init__(self, folder: Folder, kind: str) -> None:
        process = f"{_machine()}-{os.getpid()}-{_started(os.getpid())}"
        self._name = f"{kind}-{process}-{os.urandom(4).hex()}.json"
        self._folder = folder.child(LEASES)
        self._renewed = 0.0
        self._has_lapsed = False
        self._ended = trio.Event()
        self._writing = trio.Lock()

    async def take(self) -> None:
        await self._write()
        self._folder.engine.start_background(self._renew)

    async def release(self) -> None:
        self._ended.set()
        if self._renewed:
            async with self._writing:
                with suppress(ArrayfsError):  # It expires by itself.
                    await self._folder.delete(self._name)

    async def others(self) -> list[OtherLease]:
        async with aclosing(self._folder.fresh().entries()) as entries:
            times = {each.name: each.info.mtime_ns / 1e9 async for each in entries if each.info}
        if (now := times.pop(self._name, None)) is None:  # Use the store's clock, not ours.
            raise Changed(f"{self._folder.locate(self._name)}: this lease has been deleted")
        others = []
        for name, renewed in times.items():
            if not (parts := _NAME.fullmatch(name)):
                continue
            kind, is_alive = parts[1], now - renewed < EXPIRY_SECONDS
            if parts[2] == _machine() and (started := _started(int(parts[3]))) != 0:
                # A stopped writer keeps its data. A stopped gc must not hold up writers for ever.
                is_alive = started == int(parts[4]) and (is_alive or kind == WRITER)
            others.append(OtherLease(name, kind, is_alive))
        return others

    async def wait_for_collectors(self) -> None:
        polls = 0
        while any(each.kind == COLLECTOR and each.is_alive for each in await self.others()):
            if (polls := polls + 1) == 8:
                log.warning("waiting for gc to finish, which holds %s", self._folder.locate())
            await trio.sleep(_POLL_SECONDS * min(polls, 20))

    def check(self) -> None:
        """Raise if others may ever have taken this lease for dead."""
        if self._has_lapsed or time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._has_lapsed = True
            raise Changed(f"{self._folder.locate()}: gc was held up for too long; run it again")

    async def _write(self) -> None:
        began = time.time()
        facts = {"host": os.uname().nodename, "renewed": timestamp(began)}
        document = dump_json({"format_version": FORMAT_VERSION} | facts)
        await self._folder.write(self._name, document, replaces=Condition.ANY)
        if self._renewed:
            with suppress(Changed):
                self.check()
        self._renewed = began

    async def _renew(self) -> None:
        while True:
            with trio.move_on_after(RENEWAL_SECONDS):
                await self._ended.wait()
            async with self._writing:
                if self._ended.is_set():
                    return
                with suppress(ArrayfsError):
                    await self._write()
