"""A checkpoint in several files, with or without Hugging Face's `*.index.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged, brief, naming
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.metadata import expect
from arrayfs.core.formats import pytorch
from arrayfs.core.formats.bintensors import file as bintensors
from arrayfs.core.formats.lfs.pointer import refuse_pointer
from arrayfs.core.formats.pytorch.archive import open_file as open_pytorch
from arrayfs.core.formats.safetensors import file as safetensors
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.tensor import Flaw, Tensor, check_count, flawed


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
    if (document := await read_json(folder, name)) is None:
        return None
    subject = folder.locate(name)
    with naming(subject):
        weights = expect(document.get("weight_map"), dict, "weight_map")
        check_count(len(weights))
        metadata = expect(document.get("metadata") or {}, dict, "metadata")
        for shard in weights.values():
            parts = expect(shard, str, "each value of weight_map").split("/")
            if not all(names.is_usable(part) for part in parts if part != "."):
                raise Damaged(f"the shard path {brief(shard)} leads outside the index's folder")
    files = sorted(set(weights.values()))
    return await join_shards(folder, subject, files, weights, metadata)


async def join_shards(
    folder: Folder,
    subject: str,
    files: Sequence[str],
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
    placed = {
        tensor.name
        for file, shard in zip(files, shards, strict=True)
        for tensor in shard.tensors
        if weights.get(tensor.name) == file
    }
    with naming(subject):
        for file, shard in zip(files, shards, strict=True):
            carried |= shard.carried
            for tensor in shard.tensors:
                if tensor.name in placed and weights[tensor.name] != file:
                    continue
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise Damaged(f"duplicate tensor name {brief(tensor.name)} in two shards")
        for name, file in weights.items():
            if name not in tensors:
                reason = f"tensor {brief(name)} is missing from its shard {brief(file, 300)}"
                tensors[name] = flawed(name, "unknown", (), Flaw.ABSENT, f"{subject}: {reason}")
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
