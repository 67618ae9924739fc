"""The versions of a versioned dataset, and a page of what differs between two."""

from collections import Counter
from contextlib import aclosing
from typing import Any

import trio

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.diff import Difference, diff
from arrayfs.core.datasets.records import DatasetRoot, VersionDataset
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.model.records.records import Records
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.daemon.http import Reply, Request, json_reply
from arrayfs.daemon.viewer.nodes import NodeCache, Path
from arrayfs.daemon.viewer.records import row

_PAGE = 200
_COUNTED_AHEAD = 10_000  # Counting every change of a large dataset would hold up the page.
_ROWS_AT_ONCE = 12


async def choices(nodes: NodeCache, path: Path) -> dict[str, Any] | None:
    """The versions that `path` could be of, and the parts of it before and after the version."""
    for depth in range(1, len(path) + 1):
        node = await nodes.node(path[:depth])
        if isinstance(node, InsideDirectory) and isinstance(latest := node.content, DatasetRoot):
            after = path[depth:]
            word = "".join(after[:1])
            skipped = 2 if word == "versions" else word.startswith("version=")
            live = (await latest.repository.catalogue()).live
            return {
                "before": "/".join(path[:depth]),
                "after": "/".join(after[skipped:]),
                "all": [{"name": each.name, "tags": each.tags} for each in reversed(live)],
            }
    return None


async def changes(nodes: NodeCache, path: Path, request: Request) -> Reply:
    """A page of the changes from the version that the query names to the one at `path`."""
    start, count = request.number("start", 0), request.number("count", 24, _PAGE)
    dataset = (await nodes.content(path, Records)).dataset
    if not isinstance(dataset, VersionDataset):
        raise BadRequest(f"{nodes.name(path)} has no versions")
    new = dataset.source
    old = await Repository(new.folder).version(request.query.get("from", ""))
    shown: list[Difference] = []
    counts: Counter[str] = Counter()
    total: int | None = 0
    async with aclosing(diff(old, new)) as differences:
        async for difference in differences:
            if (seen := counts.total()) == start + count + _COUNTED_AHEAD:
                total = None
                break
            if start <= seen < start + count:
                shown.append(difference)
            counts[difference.change] += 1
            total = seen + 1
            if not total % 256:
                await trio.lowlevel.checkpoint()
    sides = Records(VersionDataset(old)), Records(dataset)

    async def described(difference: Difference) -> dict[str, Any]:
        positions = difference.old_position, difference.new_position
        before, after = [
            None if position is None else await row(nodes.memory, side, position, alone=False)
            for side, position in zip(sides, positions, strict=True)
        ]
        return {
            "change": difference.change,
            "key": str(difference.key),
            "columns": difference.columns if before and after else [],
            "old": before,
            "new": after,
        }

    rows = await gather(described, shown, _ROWS_AT_ONCE)
    return json_reply({"from": old.entry.name, "changes": rows, "counts": counts, "total": total})
