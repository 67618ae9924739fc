"""`warm`, `refresh` and `cache`. A path in a mount goes to that mount; any other is a source."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from arrayfs.core.base.errors import BadRequest, StoreFailed
from arrayfs.core.base.limits import human_size
from arrayfs.daemon import logs, mounts
from arrayfs.daemon.control import client
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.terminal import counted, printable


def warm(path: str, settings: Settings) -> None:
    from arrayfs.daemon.commands.progress import byte_progress

    found = _locate(path, settings)
    with byte_progress() as progress:
        bar = progress.add_task("", total=None)

        def show(state: dict[str, Any]) -> None:
            progress.update(bar, completed=state.get("done"), total=state.get("total") or None)

        if found:
            result = client.ask(found[0], {"command": "warm", "names": found[1]}, show)
        else:
            result = _run(_warm_source, path, settings, show)
    place = "the disk cache" if result["on_disk"] else "memory; this mount has no disk cache"
    files = counted(result["files"], "file")
    read, fetched = human_size(result["done"]), human_size(result["fetched"])
    print(f"Read {read} in {files}, and fetched {fetched} into {place}")
    if result["fetched"] > result["room"]:
        raise BadRequest(f"it does not all fit: the cache holds {human_size(result['room'])}")


def refresh(path: str, settings: Settings) -> None:
    if found := _locate(path, settings):
        client.ask(found[0], {"command": "refresh", "names": found[1]})
    else:
        _run(_refresh_source, path, settings)


def show_cache(directory: str | None, clear: bool, as_json: bool) -> None:
    directories = [os.path.abspath(os.path.expanduser(directory))] if directory else _in_use()
    if not directories:
        raise BadRequest("no mount has a disk cache; name one with --cache-dir")
    caches = [{"cache_dir": each, **_usage(each, clear)} for each in directories]
    if as_json:
        print(json.dumps({"version": 1, "caches": caches}, indent=2))
        return
    for cache in caches:
        size = f" of {human_size(cache['size_bytes'])}" if cache["size_bytes"] else ""
        held = f"{human_size(cache['used_bytes'])}{size} in {cache['objects']:,} objects"
        print(printable(f"{cache['cache_dir']}: {'cleared ' * clear}{held}"))


def _locate(path: str, settings: Settings) -> tuple[mounts.Mount, list[str]] | None:
    found = None if "://" in path else mounts.locate(path)
    if found and settings.cache_dir:
        raise BadRequest(f"{path} is in a mount, which has its own cache: leave out --cache-dir")
    if not found and not settings.cache_dir:
        raise BadRequest("the path is not in an arrayfs mount, so name the cache with --cache-dir")
    return found


def _run(command: Callable[..., Any], *arguments: object) -> Any:
    import trio

    logs.log_warnings()
    return trio.run(command, *arguments)


async def _warm_source(
    location: str, settings: Settings, show: Callable[[dict[str, Any]], None]
) -> dict[str, object]:
    import trio

    from arrayfs.core.base.tasks import task_group
    from arrayfs.core.namespace.warming import Warming
    from arrayfs.core.stores.sources import split_location
    from arrayfs.daemon.source import open_tree

    source, names = split_location(location)
    warming = Warming({})

    async def keep_showing() -> None:
        while True:
            await trio.sleep(0.1)
            show(warming.progress)

    async with open_tree(source, settings) as tree, task_group() as nursery:
        nursery.start_soon(keep_showing)
        await tree.bucket.store.check()
        result = await warming.run(tree.bucket, names)
        nursery.cancel_scope.cancel()
    return result


async def _refresh_source(location: str, settings: Settings) -> None:
    from arrayfs.core.namespace.refreshing import drop_stored
    from arrayfs.core.stores.sources import split_location
    from arrayfs.daemon.source import open_tree

    source, names = split_location(location)
    async with open_tree(source, settings) as tree:
        await drop_stored(tree.bucket, names)


def _in_use() -> list[str]:
    """The caches of the running mounts, or else that of the daemon's configuration."""
    from arrayfs.daemon.commands import status
    from arrayfs.daemon.supervisor import config

    running = {mount.get("cache_dir") for mount in status.collect()["mounts"]} - {None}
    if not running and os.path.exists(config.default_path()):
        running = {config.load(config.default_path()).cache_dir} - {None}
    return sorted(running)


def _usage(directory: str, clear: bool) -> dict[str, Any]:
    from arrayfs.core.stores.disk.index import FOLDER, open_disk

    try:
        owner = os.lstat(os.path.join(directory, FOLDER))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.isdir(directory):
            return {"used_bytes": 0, "size_bytes": None, "objects": 0}
        raise BadRequest(f"cannot use the cache {directory}: {error.strerror}") from error
    with ExitStack() as stack:
        if not os.getuid():
            # As its owner: files of root's would lock the service out, and it could plant links.
            os.setegid(owner.st_gid)
            stack.callback(os.setegid, os.getgid())
            os.seteuid(owner.st_uid)
            stack.callback(os.seteuid, 0)
        disk = stack.enter_context(closing(open_disk(directory)))
        used, size, objects = 0, -1, 0
        try:
            used, size, objects = disk.usage()
        except StoreFailed as error:
            if not clear:
                raise StoreFailed(f"cannot read the cache {directory}: {error}") from error
        try:
            if clear:
                disk.clear()
        except StoreFailed as error:
            raise StoreFailed(f"cannot clear the cache {directory}: {error}") from error
        return {"used_bytes": used, "size_bytes": None if size < 0 else size, "objects": objects}
