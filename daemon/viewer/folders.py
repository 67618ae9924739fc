"""What lies at a path, and a page of a folder's entries."""

import json
from contextlib import aclosing
from typing import Any

from arrayfs.core.base.errors import ArrayfsError, BadRequest, NotFound
from arrayfs.core.base.limits import KiB
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.content import Content
from arrayfs.core.model.records.choices import Choice
from arrayfs.core.model.records.records import Records
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.namespace.nodes import Directory, FileNode
from arrayfs.core.namespace.registry import SHARD_FORMATS
from arrayfs.daemon.http import Reply, Request, json_reply
from arrayfs.daemon.viewer import kinds, planes, versions
from arrayfs.daemon.viewer.files import read_start
from arrayfs.daemon.viewer.nodes import NodeCache, Path

_PREVIEW_BYTES = 64 * KiB
_PAGE = 1000


async def about(nodes: NodeCache, path: Path, request: Request) -> Reply:
    node = await nodes.node(path)
    facts: dict[str, Any] = {"source": nodes.source, "screen": "folder"}
    if isinstance(node, InsideDirectory):
        if isinstance(node.content, Records):
            facts["versions"] = await versions.choices(nodes, path)
        return json_reply(facts | await _content(node.content))
    if isinstance(node, FileNode):
        facts |= {"screen": "file", "size": node.size, "preview": await _preview(node, path[-1])}
    if not (isinstance(node, FileNode) and node.derived):
        facts |= await _inside(nodes, path, isinstance(node, FileNode))
    return json_reply(facts)


async def _content(content: Content) -> dict[str, Any]:
    if isinstance(content, Checkpoint):  # Its tensors come a page at a time.
        screen, info = "checkpoint", {"metadata": dict((await content.manifest()).metadata)}
    elif isinstance(content, Choice):  # Its options are listed as folders.
        screen, info = "group", await content.describe()
    else:
        screen, info = content.kind or "group", await content.describe()
    if isinstance(content, Array):
        info |= planes.facts_of(content)
    return {
        "screen": screen,
        "format": content.format,
        "info": json.loads(dump_json(info)),
        "views": [verb.usage for verb in registry.verbs_for(type(content)).values()],
    }


async def _preview(node: FileNode, name: str) -> dict[str, Any]:
    extension = kinds.extension_of(name)
    try:
        head = await read_start(node, kinds.SNIFFED_BYTES)
        if kinds.kind_of(extension, head) == "text":
            head = await read_start(node, _PREVIEW_BYTES)
    except ArrayfsError as error:
        return {"kind": "error", "error": str(error)}
    return kinds.preview(
        extension, head, _PREVIEW_BYTES + 1 if node.file().is_stream else node.size
    )


async def _inside(nodes: NodeCache, path: Path, is_file: bool) -> dict[str, Any]:
    """The `@` path of a stored thing, or why it cannot be entered."""
    inside = (*path[:-1], "".join(path[-1:]) + "@")
    try:
        while not isinstance(node := await nodes.node(inside), InsideDirectory):
            inside = (*inside[:-1], inside[-1] + "@")  # A stored name ending in @ hid it.
    except NotFound:
        return {}
    except ArrayfsError as error:
        return {"problem": str(error)}
    # One file of tensors or records makes a folder enterable, but it may hold other things too.
    may_hold_more = isinstance(node.content, Checkpoint) or node.content.format in SHARD_FORMATS
    return {"inside": "/".join(inside), "enters": is_file or not may_hold_more}


async def entries(nodes: NodeCache, path: Path, request: Request) -> Reply:
    start, count = request.number("start", 0), request.number("count", 100, _PAGE)
    if not isinstance(folder := await nodes.node(path), Directory):
        raise BadRequest(f"{nodes.name(path)} is a file, not a folder")
    rows: list[dict[str, Any]] = []
    seen = 0
    async with aclosing(folder.entries()) as listing:
        async for name, node in listing:
            if seen == start + count:
                return json_reply({"entries": rows, "total": None})
            if seen >= start:
                rows.append({"name": name})
                if isinstance(node, FileNode):
                    rows[-1] |= {"size": node.size, "modified": node.mtime_ns // 10**6}
            seen += 1
    return json_reply({"entries": rows, "total": seen})
