"""A page of records, the versions of a dataset, and a page of what differs between two.

Each value is given as its text, or as the path of a file that the page can show.
"""

import json
from collections import Counter
from contextlib import aclosing
from typing import Any

import numpy as np
import trio

from arrayfs.core.base.errors import ArrayfsError, BadRequest, Changed
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.cells import MASK, Linked, Stored, flatten
from arrayfs.core.datasets.diff import Difference, diff
from arrayfs.core.datasets.reading import Latest, VersionDataset
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.datasets.values import MEDIA_KINDS
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import naming_value
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.tree import path_of
from arrayfs.core.model.records.values import jsonable
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.runtime.context import FOREGROUND
from arrayfs.daemon.http import Reply, Request, json_reply
from arrayfs.daemon.viewer import files
from arrayfs.daemon.viewer.nodes import NodeCache, Path
from arrayfs.daemon.viewer.pictures import is_picture

_PAGE = 200
_ITEMS = 4  # How many items of a sequence are shown in a page of several records.
_ITEMS_ALONE = 64
_TEXT_BYTES = 1 * KiB
_TEXT_BYTES_ALONE = 64 * KiB
_JSON_BYTES = 256 * KiB  # Enough for the boxes and outlines of a busy picture.
_DECODED_BYTES = 16 * MiB
_LISTED_ELEMENTS = 4096
_RECORDS_AT_ONCE = 24
_COUNTED_AHEAD = 10_000  # Counting every change of a large dataset would hold up the page.
_ROWS_AT_ONCE = 12


async def page(nodes: NodeCache, path: Path, request: Request) -> Reply:
    start, count = request.number("start", 0), request.number("count", 24, _PAGE)
    records = await nodes.content(path, Records)
    positions = range(records.length)[start : start + count]
    rows = await gather(lambda at: _row(records, at, alone=count == 1), positions, _RECORDS_AT_ONCE)
    return json_reply({"records": rows})


async def _row(records: Records, position: int, alone: bool) -> dict[str, Any]:
    """Describe one record. An error is shown in its own cell or row, so the rest still appears."""
    items = range(_ITEMS_ALONE if alone else _ITEMS)
    mask = None if records.dataset.derives else dict.fromkeys(records.columns, items)
    try:
        record = await records.outline(position, mask)
        key, masks = await _key_and_masks(records, record)
    except Changed:
        raise
    except ArrayfsError as error:
        return {"position": position, "cells": [], "error": str(error)}

    async def cell(value: Value) -> dict[str, Any]:
        facts = {"column": value.key, "item": value.item, "items": record.lengths.get(value.key)}
        try:
            facts |= await _shown(records, record, value, alone)
        except Changed:
            raise
        except ArrayfsError as error:
            facts |= {"kind": "error", "error": str(error)}
        facts["mask"] = (value.key, value.item) in masks
        size = len(value.span if value.data is None else value.data)
        return facts | {"path": f"records/{position}/{path_of(value)}", "size": size}

    values = [value for value in record.values if (value.item or 0) in items]
    shown = await gather(cell, values)
    return {"position": position, "number": record.number, "key": key, "cells": shown}


async def _key_and_masks(
    records: Records, record: Record
) -> tuple[str | None, set[tuple[str, int | None]]]:
    """Only a versioned dataset has keys, and says which of its pictures are masks."""
    if not isinstance(records.dataset, VersionDataset):
        return None, set()
    ((key, stored),) = await records.dataset.source.rows([record.number])
    return str(key), {
        (name, item if is_sequence else None)
        for name, cell, is_sequence in flatten(stored)
        for item, each in enumerate(cell if is_sequence else [cell])
        if isinstance(each, Stored | Linked) and each.role == MASK
    }


async def _shown(records: Records, record: Record, value: Value, alone: bool) -> dict[str, Any]:
    extension, most = value.type.extension, _TEXT_BYTES_ALONE if alone else _TEXT_BYTES
    if value.key.endswith("/counts"):  # A run-length mask can be drawn only if it is whole.
        most = _JSON_BYTES
    if extension in MEDIA_KINDS:
        return files.preview(extension, b"", 0)
    if value.data is None:
        if value.is_verbatim and len(value.span) > most:
            (head,) = await value.source.read_ranges([value.span[:most]], FOREGROUND)
            return files.preview(extension, head, len(value.span))
        if len(value.span) > _DECODED_BYTES:
            return {"kind": "binary", "hex": ""}
        await records.load([record], needs=lambda _: [value])
    with naming_value(record, value):
        if not value.type.is_converted:
            return files.preview(extension, value.loaded[:most], len(value.loaded))
        return await records.engine.compute(lambda: _decoded(value, most), len(value.loaded))


def _decoded(value: Value, most: int) -> dict[str, Any]:
    """JSON goes as text, since JavaScript would round a large integer."""
    decoded, facts = value.type.decode(value.loaded), {}
    if value.type.extension == "npy":
        facts = {"dtype": str(decoded.dtype), "shape": decoded.shape}
        if is_picture(decoded.shape, decoded.dtype.kind):
            return facts | {"kind": "image"}
        if decoded.size > _LISTED_ELEMENTS or decoded.dtype.kind not in "biufU":
            return facts | {"kind": "text", "text": np.array2string(decoded)[:most], "cut": False}
    text = json.dumps(jsonable(decoded), ensure_ascii=False)
    if len(text) > _JSON_BYTES:
        return facts | {"kind": "text", "text": text[:most], "cut": True}
    return facts | {"kind": "json", "text": text}


async def version_choices(nodes: NodeCache, path: Path) -> dict[str, Any] | None:
    """The versions that `path` could be of, and the parts of it before and after the version."""
    for depth in range(1, len(path) + 1):
        node = await nodes.node(path[:depth])
        if isinstance(node, InsideDirectory) and isinstance(latest := node.content, Latest):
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
            None if position is None else await _row(side, position, alone=False)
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
    return json_reply({"from": old.listed.name, "changes": rows, "counts": counts, "total": total})
