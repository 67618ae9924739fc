"""A checkpoint in several files, with or without Hugging Face's `*.index.json`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.tensor import Tensor, check_count

OpenShard = Callable[[Folder, str], Awaitable[Checkpoint | None]]
"""Gives None if there is no such file."""


async def open_index(
    folder: Folder, subject: str, document: Mapping[str, Any], open_shard: OpenShard
) -> Checkpoint:
    """The index decides which file a tensor is read from; one that it lacks is still shown."""
    with naming(subject):
        weights = expect(document.get("weight_map"), dict, "weight_map")
        check_count(len(weights))
        metadata = expect(document.get("metadata") or {}, dict, "metadata")
        for shard in weights.values():
            parts = expect(shard, str, "each value of weight_map").split("/")
            if not all(names.is_usable(part) for part in parts if part != "."):
                raise Damaged(f"the shard path {brief(shard)} leads outside the index's folder")
    files = sorted(set(weights.values()))
    return await join_shards(folder, subject, files, open_shard, weights, metadata)


async def join_shards(
    folder: Folder,
    subject: str,
    files: Sequence[str],
    open_shard: OpenShard,
    weights: Mapping[str, str],
    metadata: Mapping[str, Any],
) -> Checkpoint:
    async def open_one(file: str) -> Checkpoint:
        if shard := await open_shard(folder, file):
            return shard
        raise Damaged(f"{subject}: its shard {brief(file, 300)} is missing")

    shards = await gather(open_one, files)
    tensors: dict[str, Tensor] = {}
    carried: dict[str, str] = {}
    with naming(subject):
        for file, shard in zip(files, shards, strict=True):
            carried |= shard.carried
            for tensor in shard.tensors:
                if weights.get(tensor.name, file) != file:
                    continue
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise Damaged(f"duplicate tensor name {brief(tensor.name)} in two shards")
        for name, file in weights.items():
            if name not in tensors:
                raise Damaged(f"tensor {brief(name)} is missing from its shard {brief(file, 300)}")
        check_count(len(tensors))
    return Checkpoint(
        folder.engine,
        subject,
        shards[0].format if shards else "safetensors",
        list(tensors.values()),
        {**carried, **metadata},
        carried,
        [checksum for shard in shards for checksum in shard.checksums],
    )
