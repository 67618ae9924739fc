"""A checkpoint in several files, with or without Hugging Face's `*.index.json`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import Changed, Damaged, brief, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.metadata import PARSED_GROWTH, expect
from arrayfs.core.formats import pytorch
from arrayfs.core.formats.bintensors import file as bintensors
from arrayfs.core.formats.common.parsing import Stage, reserve_header
from arrayfs.core.formats.lfs.pointer import refuse_pointer
from arrayfs.core.formats.pytorch.archive import open_file as open_pytorch
from arrayfs.core.formats.safetensors import file as safetensors
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.model.tensor import Flaw, check_count, flawed
from arrayfs.core.runtime.engine import Engine

_JOINED_BYTES = 400  # For each tensor, while the shards are joined.


async def open_shard(folder: Folder, name: str) -> Checkpoint | None:
    """None if there is no such file. It is never read as an index, which rules out cycles."""
    if (file := await folder.file(name)) is None:
        return None
    await refuse_pointer(file)
    for open_weights in open_pytorch, safetensors.open_file, bintensors.open_file:
        if checkpoint := await open_weights(folder, name, file):
            return checkpoint
    if name.endswith(pytorch.FORMAT.suffixes):
        raise Damaged(f"{file.name}: truncated, or not a PyTorch file")
    return await (bintensors.read if name.endswith(".bt") else safetensors.read)(folder, file)


async def open_index(folder: Folder, name: str) -> Checkpoint | None:
    """As in transformers, the shards decide which tensors there are. The index breaks ties."""
    if (index := await folder.file(name)) is None:
        return None
    engine, subject, shards = folder.engine, folder.locate(name), dict[str, Checkpoint]()

    async def load() -> Manifest:
        async with reserve_header(engine, PARSED_GROWTH * index.size, Stage.SHARD_INDEX):
            weights, metadata = await _read_index(folder, name)
            files = sorted(set(weights.values()))
            # The shards are opened only once, so that a later load sees the same versions.
            if not shards:
                shards.update(await _open_shards(folder, subject, files))
            elif files != list(shards):
                raise Changed(f"{subject}: it names other shards than it did")
            return await _join(engine, subject, shards, weights, metadata)

    checkpoint = await Checkpoint(engine, subject, "safetensors", load).checked()
    checkpoint.format = next((shard.format for shard in shards.values()), checkpoint.format)
    return checkpoint


async def open_numbered(folder: Folder, files: Sequence[str]) -> Checkpoint:
    """Shards that have no index."""
    shards = await _open_shards(folder, subject := folder.locate(), files)
    load = partial(_join, folder.engine, subject, shards, {}, {})
    return await Checkpoint(folder.engine, subject, shards[files[0]].format, load).checked()


async def _read_index(folder: Folder, name: str) -> tuple[dict[str, str], dict[str, Any]]:
    """The shard of each tensor, and the metadata."""
    if (document := await read_json(folder, name)) is None:
        raise Changed(f"{folder.locate(name)}: it has been deleted")
    subject = folder.locate(name)
    with naming(subject):
        weights = expect(document.get("weight_map"), dict, "weight_map")
        check_count(len(weights))
        metadata = expect(document.get("metadata") or {}, dict, "metadata")
        for shard in weights.values():
            parts = expect(shard, str, "each value of weight_map").split("/")
            if not all(names.is_usable(part) for part in parts if part != "."):
                raise Damaged(f"the shard path {brief(shard)} leads outside the index's folder")
    return weights, metadata


async def _open_shards(folder: Folder, subject: str, files: Sequence[str]) -> dict[str, Checkpoint]:
    async def open_one(file: str) -> Checkpoint:
        if shard := await open_shard(folder, file):
            return shard
        raise Damaged(f"{subject}: its shard {brief(file, 300)} is missing")

    return dict(zip(files, await gather(open_one, files), strict=True))


async def _join(
    engine: Engine,
    subject: str,
    shards: Mapping[str, Checkpoint],
    weights: Mapping[str, str],
    metadata: Mapping[str, Any],
) -> Manifest:
    manifests = await gather(Checkpoint.manifest, list(shards.values()))
    tables = {file: each.tensors for file, each in zip(shards, manifests, strict=True)}
    size = _JOINED_BYTES * sum(map(len, tables.values()))
    with naming(subject):
        tensors = await engine.compute(partial(_join_tables, subject, tables, weights), size)
    carried = {key: value for each in manifests for key, value in each.carried.items()}
    checksums = [checksum for each in manifests for checksum in each.checksums]
    return Manifest(tensors, {**carried, **metadata}, carried, checksums)


def _join_tables(
    subject: str, tables: Mapping[str, TensorTable], weights: Mapping[str, str]
) -> TensorTable:
    placed = {
        name
        for file, table in tables.items()
        for name in table.names()
        if weights.get(name) == file
    }
    parts, seen = [], set[str]()
    for file, table in tables.items():
        rows = []
        for row, name in enumerate(table.names()):
            if name in placed and weights[name] != file:
                continue
            if name in seen:
                raise Damaged(f"duplicate tensor name {brief(name)} in two shards")
            seen.add(name)
            rows.append(row)
        check_count(len(seen))
        parts.append(table if len(rows) == len(table) else table.take(rows))
    absent = []
    for name, file in weights.items():
        if name not in seen:
            reason = f"tensor {brief(name)} is missing from its shard {brief(file, 300)}"
            absent.append(flawed(name, "unknown", (), Flaw.ABSENT, f"{subject}: {reason}"))
    check_count(len(seen) + len(absent))
    return TensorTable.chain([*parts, TensorTable.of(absent)])
