"""Telling which checkpoint a file or a folder is: by its bytes, and failing that by its name."""

import re
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial

from arrayfs.core.base import names
from arrayfs.core.base.errors import CannotList, Damaged, brief
from arrayfs.core.base.limits import TENSOR_HEADER_BYTES, KiB
from arrayfs.core.formats.bintensors import header as bintensors
from arrayfs.core.formats.common.flat import LENGTH_BYTES, open_flat
from arrayfs.core.formats.common.lfs import refuse_pointer
from arrayfs.core.formats.huggingface.sharded import join_shards, open_index
from arrayfs.core.formats.orbax import checkpoint as orbax
from arrayfs.core.formats.orbax.ocdbt import MANIFEST
from arrayfs.core.formats.pytorch import archive as pytorch
from arrayfs.core.formats.safetensors import header as safetensors
from arrayfs.core.formats.tensorflow import table
from arrayfs.core.formats.tensorflow.bundle import INDEX_SUFFIX, open_bundle
from arrayfs.core.io import zip as zips
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.content import FileFormat, FolderFormat
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import Span

_HEAD_BYTES = 64 * KiB
_LISTED_NAMES = 1000
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")
_SHARD_INDEXES = (".safetensors.index.json", ".bin.index.json", ".bt.index.json")
# A brace alone is too weak a sign: a TFRecord file has a checksum there.
_JSON_OBJECT = re.compile(rb'\s*\{\s*(\}\s*\Z|"[^\x00-\x1f]*?("\s*:|\Z))')
# No zero byte, because the header length of a safetensors file may start with a brace too.
_SHARD_INDEX = re.compile(rb'(\xef\xbb\xbf)?\s*\{[^\0]*"weight_map"\s*:\s*\{')
_TF_DATA = re.compile(r"(.*)\.data-\d{5}-of-\d{5}", re.DOTALL)
_TF_LATEST = re.compile(rb'^\s*model_checkpoint_path: *"(?:.*/)?(.*)"', re.MULTILINE)
_NUMBERED_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.safetensors", re.DOTALL)
_USUAL_FILES = (
    *("model.safetensors.index.json", "model.safetensors", "model.bt"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
)


async def _by_content(folder: Folder, name: str, file: File) -> Checkpoint | None:
    if data_file := _TF_DATA.fullmatch(name):  # Its bytes are a tensor's, so they tell nothing.
        if checkpoint := await _open_prefix(folder, data_file[1]):
            return checkpoint
        raise Damaged(f"{file.name}: its index, {data_file[1]}{INDEX_SUFFIX}, is missing")
    head = bytes(await file.read_at(0, _HEAD_BYTES))
    if _SHARD_INDEX.match(head):
        return await _open_index(folder, name)
    if head.startswith(b"model_checkpoint_path:"):
        return await _open_latest(folder, name)
    return await _open_weights(folder.engine, file, head)


async def _open_weights(engine: Engine, file: File, head: bytes) -> Checkpoint | None:
    """A checkpoint that is one file."""
    if head.startswith(zips.MAGIC):
        load = partial(_open_zip, engine, file, head)
        return await engine.cached(("pytorch", *file.id), load, lambda c: c.footprint if c else 0)
    if head.startswith(pytorch.LEGACY_MAGIC):
        raise Damaged(
            f"{file.name}: PyTorch's format from before 1.6, which is no zip, is not supported; "
            "load it and save it again"
        )
    length, header = int.from_bytes(head[:LENGTH_BYTES], "little"), head[LENGTH_BYTES:]
    if 2 <= length < 1 << 40 and _JSON_OBJECT.match(header[:length]):
        return await open_flat(engine, file, "safetensors", safetensors.parse_header)
    # It has no magic number, so only a header that decodes makes the claim.
    fits = 2 <= length <= min(TENSOR_HEADER_BYTES, file.size - LENGTH_BYTES)
    if fits and header[0] <= 1 and header[:2] != b"\0\0":
        with suppress(bintensors.NotBintensors):
            return await open_flat(engine, file, "bintensors", bintensors.parse_header)
    return None


async def _open_zip(engine: Engine, file: File, head: bytes) -> Checkpoint | None:
    try:
        archive = await zips.open_zip(engine, file)
    except Damaged:
        first = head[30:][: int.from_bytes(head[26:28], "little")]
        if first.endswith(f"/{pytorch.PICKLE}".encode()):
            raise
        return None
    root = pytorch.find_root(archive)
    return None if root is None else await pytorch.open_torch(engine, file, archive, root)


async def _by_name(folder: Folder, name: str, file: File) -> Checkpoint | None:
    """For a file that no format knows by its first bytes. Mostly this gives the cause."""
    await refuse_pointer(file)
    engine, lower = folder.engine, name.lower()
    if lower.endswith(_SHARD_INDEXES):
        return await _open_index(folder, name)
    if lower.endswith(".safetensors"):
        return await open_flat(engine, file, "safetensors", safetensors.parse_header)
    if lower.endswith(".bt"):
        return await open_flat(engine, file, "bintensors", bintensors.parse_header)
    if lower.endswith((".pt", ".pth", "pytorch_model.bin")):
        await zips.open_zip(engine, file)
        raise Damaged(f"{file.name}: this zip has no {pytorch.PICKLE}, so it is not PyTorch's")
    if name == MANIFEST:
        return await orbax.open_orbax(folder, ())
    tail = await file.read_at(max(0, file.size - len(table.MAGIC)), len(table.MAGIC))
    if tail == table.MAGIC or await _has_data_files(folder, name):
        return await open_bundle(folder, name, file)
    return None


async def _has_data_files(folder: Folder, name: str) -> bool:
    if not name.endswith(INDEX_SUFFIX):
        return False
    start = name.removesuffix(INDEX_SUFFIX) + ".data-00000-of-"
    return any(entry.name.startswith(start) for entry in await _first_entries(folder))


async def _open_index(folder: Folder, name: str) -> Checkpoint | None:
    document = await read_json(folder, name)
    if document is None:
        return None
    return await open_index(folder, folder.locate(name), document, _open_shard)


async def _open_shard(folder: Folder, name: str) -> Checkpoint | None:
    """Never an index itself, so indexes cannot form a cycle."""
    file = await folder.file(name)
    if file is None:
        return None
    await refuse_pointer(file)
    head = bytes(await file.read_at(0, _HEAD_BYTES))
    if checkpoint := await _open_weights(folder.engine, file, head):
        return checkpoint
    if name.endswith(_TORCH_SUFFIXES):
        raise Damaged(f"{file.name}: truncated, or not a PyTorch zip")
    if name.endswith(".bt"):
        return await open_flat(folder.engine, file, "bintensors", bintensors.parse_header)
    return await open_flat(folder.engine, file, "safetensors", safetensors.parse_header)


async def _open_prefix(folder: Folder, prefix: str) -> Checkpoint | None:
    index = await folder.file(prefix + INDEX_SUFFIX)
    return await open_bundle(folder, prefix + INDEX_SUFFIX, index) if index else None


async def _open_latest(folder: Folder, name: str) -> Checkpoint | None:
    """TensorFlow's text file `checkpoint`. Its path is the writer's, so only the name counts."""
    fetched = await folder.read(name, Span(0, _HEAD_BYTES), limit=_HEAD_BYTES)
    found = fetched and _TF_LATEST.search(bytes(fetched.data))
    if not found:
        return None
    unescaped = re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), found[1])
    prefix = unescaped.decode(errors="surrogateescape")
    if names.is_usable(prefix) and (checkpoint := await _open_prefix(folder, prefix)):
        return checkpoint
    raise Damaged(f"{folder.locate(name)}: {brief(prefix + INDEX_SUFFIX)}, its latest, is missing")


async def _first_entries(folder: Folder) -> list[Entry]:
    found: list[Entry] = []
    with suppress(CannotList):
        async with aclosing(folder.entries()) as entries:
            async for entry in entries:
                found.append(entry)
                if len(found) >= _LISTED_NAMES:
                    break
    return found


async def _open_folder(folder: Folder) -> Checkpoint | None:
    for name in _USUAL_FILES:
        if await folder.has(name):
            return await (_open_index if name.endswith(".json") else _open_shard)(folder, name)
    if await folder.has("saved_model.pb") or await folder.has("saved_model.pbtxt"):
        if checkpoint := await _open_prefix(folder.child("variables"), "variables"):
            return checkpoint
        raise Damaged(f"{folder.locate('variables/variables.index')}: it is missing")
    if await folder.has(orbax.AGGREGATE) and (latest := await _open_latest(folder, "checkpoint")):
        return latest
    entries = await _first_entries(folder)
    files = [entry.name for entry in entries if entry.info]
    return await _open_only(folder, files) or await orbax.open_orbax(folder, entries)


async def _open_only(folder: Folder, files: Sequence[str]) -> Checkpoint | None:
    """The checkpoint among `files`, if there is no doubt which."""
    if len(indexes := [name for name in files if name.endswith(_SHARD_INDEXES)]) == 1:
        return await _open_index(folder, indexes[0])
    weights = [name for name in files if name.endswith(".safetensors")]
    numbered = [found for name in weights if (found := _NUMBERED_SHARD.fullmatch(name))]
    if len({(found[1], found[3]) for found in numbered}) == 1:
        stem, first, count = numbered[0].groups()
        start = min(1, int(first))
        promised = [f"{stem}-{start + n:05}-of-{count}.safetensors" for n in range(int(count))]
        # Some writers count from 0 up to and including the last number.
        shards = sorted({*promised, *(found[0] for found in numbered)})
        return await join_shards(folder, folder.locate(), shards, _open_shard, {}, {})
    if len(weights) == 1 and any(name.endswith("config.json") for name in files):
        return await _open_shard(folder, weights[0])
    if len(prefixes := {found[1] for name in files if (found := _TF_DATA.fullmatch(name))}) == 1:
        return await _open_prefix(folder, prefixes.pop())
    return None


CHECKPOINT_FILE = FileFormat(
    _by_content, (".safetensors", ".bt", INDEX_SUFFIX, ".index.json", *_TORCH_SUFFIXES)
)
NAMED_CHECKPOINT_FILE = FileFormat(_by_name, implied_suffix=INDEX_SUFFIX)
CHECKPOINT_FOLDER = FolderFormat(
    _open_folder, (*_USUAL_FILES[:2], "saved_model.pb", orbax.TREE_METADATA, orbax.STEP_METADATA)
)
