"""`ls`, `info` and `cat`: the mount's tree, without a mount."""

import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing

import trio

from arrayfs.core.base.errors import BadRequest, Denied, NotFound
from arrayfs.core.base.limits import MiB
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.datasets.documents import CATALOGUE
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.namespace.nodes import Directory, FileNode, Node
from arrayfs.core.namespace.registry import INFO
from arrayfs.core.namespace.resolver import resolve, walk
from arrayfs.core.stores.sources import split_location
from arrayfs.daemon.commands.tables import checkpoint_table
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.source import open_tree
from arrayfs.daemon.terminal import printable


@asynccontextmanager
async def open_location(
    location: str, settings: Settings, own_views: bool = False
) -> AsyncIterator[tuple[Directory, list[str]]]:
    source, names = split_location(location)
    async with open_tree(source, settings, own_views) as tree:
        await tree.bucket.store.check()
        yield tree.root(), names


async def list_folder(location: str, settings: Settings, long: bool) -> None:
    async with open_location(location, settings) as (root, names):
        node = await walk(root, names)
        if not isinstance(node, Directory):
            _print_entry(names[-1], node, long)
            return
        async with aclosing(node.entries()) as entries:
            async for name, child in entries:
                _print_entry(name, child, long)


def _print_entry(name: str, node: Node | None, long: bool) -> None:
    line = printable(name) if sys.stdout.isatty() else name
    if long and isinstance(node, FileNode):
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(node.mtime_ns // 10**9))
        line = f"{node.size:>16}  {when}  {line}"
    elif long:
        line = f"{'-':>16}  {'':16}  {line}/"
    sys.stdout.buffer.write(line.encode(errors="surrogateescape") + b"\n")


async def enter(root: Directory, names: Sequence[str]) -> Node:
    """The inside of what `names` lead to if it has one, and otherwise the thing itself."""
    try:
        return await resolve(root, names)
    except NotFound:
        return await walk(root, names)


async def show_info(location: str, settings: Settings, as_json: bool) -> None:
    """What is of no known format is described as it is stored."""
    async with open_location(location, settings, own_views=True) as (root, names):
        node = await enter(root, names)
        content = node.content if isinstance(node, InsideDirectory) else None
        if isinstance(content, Checkpoint) and not as_json:
            print(*checkpoint_table(content, await content.manifest()), sep="\n")
        elif isinstance(node, InsideDirectory) and node.content.kind:
            await _copy_out(await node.lookup(INFO), INFO)
        elif isinstance(node, FileNode):
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(node.mtime_ns // 10**9))
            described = {"kind": "file", "size": node.size, "modified": modified}
            sys.stdout.buffer.write(dump_json(described))
        else:
            await _explain_empty_dataset(root, names)
            sys.stdout.buffer.write(dump_json({"kind": "folder"}))


async def _explain_empty_dataset(root: Directory, names: Sequence[str]) -> None:
    """One whose versions are all removed has no inside, and looking for it says why."""
    try:
        await walk(root, [*names, CATALOGUE])
    except (NotFound, Denied):
        return
    await walk(root, [*names[:-1], "".join(names[-1:]) + "@"])


async def print_files(locations: Sequence[str], settings: Settings) -> None:
    for location in locations:
        async with open_location(location, settings) as (root, names):
            await _copy_out(await walk(root, names), names[-1] if names else "the source")


async def _copy_out(node: Node, name: str) -> None:
    if not isinstance(node, FileNode):
        hint = "; try data.npy or info.json in it" if isinstance(node, InsideDirectory) else ""
        raise BadRequest(f"{name} is a folder{hint}")
    with closing(await node.file().open()) as file:
        offset = 0
        # As small as the kernel's reads at first, so that the same limits and prefetch apply.
        while data := await file.read(offset, MiB // 8 if offset < 4 * MiB else MiB):
            await trio.to_thread.run_sync(sys.stdout.buffer.write, data)
            offset += len(data)
