"""A page of records: each value as its text, or as the path of a file that the page can show."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from arrayfs.core.base.errors import ArrayfsError, Changed
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.cells import MASK, BlobRef, LinkRef, flatten
from arrayfs.core.datasets.records import VersionDataset
from arrayfs.core.datasets.values import MEDIA_KINDS
from arrayfs.core.model.records.dataset import Record, Value
from arrayfs.core.model.records.reader import naming_value
from arrayfs.core.model.records.records import Records, path_of
from arrayfs.core.model.records.values import jsonable
from arrayfs.core.runtime.context import FOREGROUND
from arrayfs.daemon.http import Reply, Request, json_reply
from arrayfs.daemon.viewer import kinds
from arrayfs.daemon.viewer.memory import ReplyMemory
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


async def page(nodes: NodeCache, path: Path, request: Request) -> Reply:
    start, count = request.number("start", 0), request.number("count", 24, _PAGE)
    records = await nodes.content(path, Records)
    positions = range(records.length)[start : start + count]
    describe = partial(row, nodes.memory, records, alone=count == 1)
    rows = await gather(describe, positions, _RECORDS_AT_ONCE)
    return json_reply({"records": rows})


async def row(memory: ReplyMemory, records: Records, position: int, alone: bool) -> dict[str, Any]:
    """Describe one record. An error is shown in its own cell or row, so the rest still appears."""
    items = range(_ITEMS_ALONE if alone else _ITEMS)
    mask = None if records.dataset.parses_values else dict.fromkeys(records.columns, items)
    try:
        record = await records.outline(position, mask)
        key, masks = await _key_and_masks(records, record)
    except Changed:
        raise
    except ArrayfsError as error:
        return {"position": position, "cells": [], "error": str(error)}

    async def cell(value: Value) -> dict[str, Any]:
        facts = {"column": value.key, "item": value.item, "items": record.lengths.get(value.key)}
        value = replace(value)  # What is loaded into a copy is freed with this cell.
        async with memory.reserve(_loaded_bytes(value)):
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
        if isinstance(each, BlobRef | LinkRef) and each.role == MASK
    }


def _loaded_bytes(value: Value) -> int:
    """About the memory that showing `value` takes, stored and decoded."""
    needs_loading = value.data is None and value.type.extension not in MEDIA_KINDS
    if not needs_loading or len(value.span) > _DECODED_BYTES:
        return 0
    return min(len(value.span), _JSON_BYTES) if value.is_verbatim else 2 * len(value.span)


async def _shown(records: Records, record: Record, value: Value, alone: bool) -> dict[str, Any]:
    extension, most = value.type.extension, _TEXT_BYTES_ALONE if alone else _TEXT_BYTES
    if value.key.endswith("/counts"):  # A run-length mask can be drawn only if it is whole.
        most = _JSON_BYTES
    if extension in MEDIA_KINDS:
        return kinds.preview(extension, b"", 0)
    if value.data is None:
        if value.is_verbatim and len(value.span) > most:
            (head,) = await value.source.read_ranges([value.span[:most]], FOREGROUND)
            return kinds.preview(extension, head, len(value.span))
        if len(value.span) > _DECODED_BYTES:
            return {"kind": "binary", "hex": ""}
        await records.load([record], to_load=lambda _: [value])
    with naming_value(record, value):
        if not value.type.is_converted:
            return kinds.preview(extension, value.loaded[:most], len(value.loaded))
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
