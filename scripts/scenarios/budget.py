"""Metadata and listings that are each a good part of the budget, many at once."""

import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np

from scripts.scenarios import pattern
from scripts.scenarios.harness import Check, Trial, scenario
from scripts.scenarios.memory import MEMORY_MIB, in_threads
from scripts.scenarios.rig import Put, Store, mounted, serve

LISTINGS = 24


@scenario
def checkpoint_headers(trial: Trial) -> Iterator[Check]:
    """One tensor from each of 16 checkpoints of 50,000 tensors."""
    files, tensors = trial.size((16, 50_000), (2, 100))
    header = {
        f"layers.{n}.weight": {"dtype": "U8", "shape": [8], "data_offsets": [8 * n, 8 * n + 8]}
        for n in range(tensors)
    }
    body = pattern.safetensors(header, pattern.content(0, 8 * tensors))

    def fill(put: Put) -> None:
        for number in range(files):
            put(f"{number}.safetensors", body)

    with serve(trial, fill) as store, mounted(trial, store, memory_mib=MEMORY_MIB) as mount:

        def is_right(number: int) -> bool:
            path = mount.path / f"{number}.safetensors@/layers.{number}.weight/data.raw"
            return path.read_bytes() == pattern.content(0, 8, 0, 8 * number)

        yield from in_threads(mount, "tensors read", files, is_right)


@scenario
def shard_indexes(trial: Trial) -> Iterator[Check]:
    """A read of 200 bytes across 200 shards, each with an index of 16 MiB."""
    shards, chunks = trial.size((200, 1 << 20), (4, 1 << 10))
    index = np.full((chunks, 2), np.iinfo(np.uint64).max, "<u8")
    index[0] = 0, 1
    body = b"\x07" + index.tobytes()

    def fill(put: Put) -> None:
        codecs = [pattern.sharding([1, 1], [pattern.LITTLE_ENDIAN])]
        put("a/zarr.json", pattern.zarr_metadata([shards, chunks], [1, chunks], codecs, "uint8"))
        for number in range(shards):
            put(f"a/c/{number}/0", body)

    with serve(trial, fill) as store, mounted(trial, store, memory_mib=MEMORY_MIB) as mount:
        path = mount.path / "a@/slice=:,0/data.raw"
        yield from in_threads(mount, "reads", 1, lambda _: path.read_bytes() == b"\x07" * shards)


@scenario
def minishard_indexes(trial: Trial) -> Iterator[Check]:
    """A read of 200 bytes across 200 precomputed shards, each with a minishard index of 16 MiB."""
    shards, chunks = trial.size((200, 700_000), (4, 1000))
    sharding = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", "shard_bits": 8}
    sharding |= {"preshift_bits": 20, "minishard_bits": 0}
    scale = {"key": "s", "encoding": "raw", "resolution": [1, 1, 1], "sharding": sharding}
    scale |= {"size": [shards << 20, 1, 1], "chunk_sizes": [[1, 1, 1]]}
    info = {"type": "image", "data_type": "uint8", "num_channels": 1, "scales": [scale]}
    # Each chunk starts one byte before the end of the last, so that all are the same byte.
    index = np.repeat(np.array([[1], [-1], [1]], "<i8"), chunks, axis=1)

    def fill(put: Put) -> None:
        put("a/info", json.dumps(info).encode())
        for number in range(shards):
            index[:2, 0] = number << 20, 0
            head = struct.pack("<QQB", 1, 1 + index.nbytes, 7)
            put(f"a/s/{number:02x}.shard", head + index.tobytes())

    with serve(trial, fill) as store, mounted(trial, store, memory_mib=MEMORY_MIB) as mount:
        path = mount.path / f"a@/slice=::{1 << 20}/data.raw"
        yield from in_threads(mount, "reads", 1, lambda _: path.read_bytes() == b"\x07" * shards)


@scenario
def open_listings(trial: Trial) -> Iterator[Check]:
    """24 open listings of 200,000 names, of one folder and of 24, local and in a bucket."""
    names = file_names(trial.size(200_000, 1200))
    bucket = trial.folder / "root" / "bucket"
    make_folders(bucket, names, LISTINGS)
    with serve(trial, root=bucket.parent) as store:
        for kind, source in ("local", bucket), ("bucket", store):
            for folders in 1, LISTINGS:
                for check in _list_in_turns(trial, source, names, folders):
                    yield check.of(f"{kind}, {folders} of the folders")


def file_names(count: int) -> list[str]:
    """Sorted, and as hard to compress as hashes are."""
    digits = pattern.content(0, 8 * count).hex()
    return sorted(f"{digits[at : at + 16]}.jpg" for at in range(0, len(digits), 16))


def make_folders(root: Path, names: Sequence[str], count: int) -> None:
    """Folders `0`, `1` and so on. All but the first are links, which arrayfs takes for others."""
    (root / "0").mkdir(parents=True)
    for number, name in enumerate(names):
        if number % 1000:  # A hard link is made sooner than a file.
            os.link(f"{root}/0/{names[number - number % 1000]}", f"{root}/0/{name}")
        else:
            (root / "0" / name).touch()
    for number in range(1, count):
        (root / str(number)).symlink_to("0")


def _list_in_turns(
    trial: Trial, source: Store | Path, names: Sequence[str], folders: int
) -> Iterator[Check]:
    """Each listing reads a few pages. Then the first, which has waited longest, reads on."""
    head, wrong = min(2500, len(names) // 12), []
    # With no TTL, listings of one folder share nothing, as if they were opened minutes apart.
    flags = ["--ttl=0"] if folders == 1 else []
    with mounted(trial, source, *flags, memory_mib=MEMORY_MIB) as mount, ExitStack() as stack:
        listings = []
        for number in range(LISTINGS):
            listings.append(stack.enter_context(os.scandir(mount.path / str(number % folders))))
            if [entry.name for entry in islice(listings[-1], head)] != names[:head]:
                wrong.append(f"the start of listing {number}")
        if [entry.name for entry in listings[0]] != names[head:]:
            wrong.append("the rest of listing 0")
        yield Check.none("wrong listings", wrong)
        yield mount.memory_check()
        yield mount.log_check()
