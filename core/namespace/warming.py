"""Fetching what a file, a folder or a view needs, by reading it and keeping nothing."""

from contextlib import aclosing, nullcontext
from dataclasses import dataclass

import trio

from arrayfs.core.base import names
from arrayfs.core.base.errors import StoreFailed
from arrayfs.core.base.tasks import task_group
from arrayfs.core.io.bucket import Bucket
from arrayfs.core.io.file import read_through
from arrayfs.core.model.records.choices import Choice
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.namespace.plain import Namespace
from arrayfs.core.namespace.resolver import walk

_READERS = 32
_LARGE_READERS = 4  # More readers would each get a smaller share of memory.
_LARGE_BYTES = 16 << 20
_FOUND_AHEAD = 10_000
_WHOLE_OF = {"array": "data.raw", "records": "stream.tar"}


@dataclass
class Warming:
    """Updates `progress` as it goes: `done` bytes, of a `total` that grows as files are found."""

    progress: dict[str, int]

    async def run(self, bucket: Bucket, path: list[str]) -> dict[str, object]:
        store, disk = bucket.store, bucket.store.disk
        if disk:  # Memory may hold what the disk has lost, and would hide that.
            bucket = bucket.detached()
        before = (store.source.fetched_bytes, disk.status().errors if disk else 0)
        self.progress.update(files=0, done=0, total=0)
        found, waiting = trio.open_memory_channel[FileNode](_FOUND_AHEAD)
        large = trio.Semaphore(_LARGE_READERS)
        async with task_group() as nursery:
            for _ in range(_READERS):
                nursery.start_soon(self._read_all, waiting, large)
            with found:
                await self._find(await walk(Namespace(bucket).root(), path), found)
        if disk and (disk.status().errors > before[1] or disk.status().is_suspended):
            raise StoreFailed(disk.last_error())
        return {
            **self.progress,
            "fetched": store.source.fetched_bytes - before[0],
            "on_disk": disk is not None,
            "room": disk.status().capacity if disk else bucket.engine.budget,
        }

    async def _find(self, node: Node, found: trio.MemorySendChannel[FileNode]) -> None:
        if isinstance(node, FileNode):
            self.progress["total"] += node.size if node.file().has_size else 0
            await found.send(node)
        elif isinstance(node, InsideDirectory):
            whole = _WHOLE_OF.get(node.content.kind or "")
            if whole and not isinstance(node.content, Choice):
                await self._find(await node.lookup(whole), found)
                return
            reserved = registry.own_names(node.content)
            async with aclosing(node.content.members()) as members:
                async for member in members:
                    await self._find(await node.lookup(names.escape(member.name, reserved)), found)
        elif isinstance(node, Directory):
            async with aclosing(node.entries()) as entries:
                async for name, child in entries:
                    await self._find(child or await node.lookup(name), found)

    async def _read_all(
        self, waiting: trio.MemoryReceiveChannel[FileNode], large: trio.Semaphore
    ) -> None:
        async for node in waiting:
            async with large if node.size > _LARGE_BYTES else nullcontext():
                await self._read(node)

    async def _read(self, node: FileNode) -> None:
        async with aclosing(read_through(node.file())) as parts:
            async for part in parts:
                self.progress["done"] += len(part)
                if not node.file().has_size:
                    self.progress["total"] += len(part)
                await trio.lowlevel.checkpoint()  # A cache hit would not let others run.
        self.progress["files"] += 1
