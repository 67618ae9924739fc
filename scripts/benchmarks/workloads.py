"""The work behind the headline figures: its data, its reader, its peers and its target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tensorstore as ts

from scripts.benchmarks import checkpoints, listing, mount, records, views
from scripts.benchmarks.harness import Bench, Bucket, Run
from scripts.benchmarks.mount import GIB, read_blocks, read_fromfile, zarr_bucket
from scripts.benchmarks.peers import read_whole, tensorstore_peers
from scripts.benchmarks.servers import gcsfuse
from scripts.benchmarks.timing import Reading

Reader = Callable[[Path], Reading]
Peers = Mapping[str, Callable[[], Run]]
TEN = 10


@dataclass(frozen=True)
class Workload:
    name: str
    work: str
    amount: float
    unit: str
    bucket: Callable[[Bench, int], Bucket]
    """Takes how many times the usual size."""
    reader: Reader
    fact: str
    """The bucket's name for the checksum of what is read."""
    peers: Callable[["Workload", Bench, Bucket], Peers]
    at_least: float
    files: Sequence[str] = ()
    """What is read, if that is not the bucket as it is."""
    growing: tuple[Reader, Reader] | None = None
    """Readers of the usual size and of ten times that, if `reader` will not do."""


def on_gcsfuse(workload: Workload, bench: Bench, bucket: Bucket) -> Peers:
    def run() -> Run:
        with gcsfuse(bench.store, bucket.name) as mounted:
            reader = partial(workload.reader, mounted.path)
            return bench.measure(reader, bucket.facts[workload.fact], mounted)

    return {"gcsfuse, fast setting": run}


def by_granular(workload: Workload, bench: Bench, bucket: Bucket) -> Peers:
    return {"Granular on gcsfuse, fast setting": partial(records.over_gcsfuse, bench, bucket, True)}


def by_tensorstore(
    read: Callable[[Any], Any], workload: Workload, bench: Bench, bucket: Bucket, cache: int = 0
) -> Peers:
    expected = bucket.facts[workload.fact]
    return tensorstore_peers(bench, bucket, "zarr3", "vol.zarr", expected, read, cache)


def downsampled(array: Any) -> Any:
    return read_whole(ts.downsample(array, [4, 4, 4], "mean"))


def as_float32(array: Any) -> Any:
    return read_whole(array.astype(ts.float32))


def of_zarr(name: str, view: str, read: Callable[[Any], Any], at_least: float) -> Workload:
    """Ten times the array does not fit in a reader's memory, so that is read in blocks."""
    path = str(Path("vol.zarr@", view, "data.raw"))
    return Workload(
        name,
        f"1 GiB zarr, `{view or 'numpy.fromfile'}`",
        GIB / 1e6,
        "MB/s",
        zarr_bucket,
        partial(read_fromfile, path),
        view or "all",
        partial(by_tensorstore, read),
        at_least,
        [path],
        (partial(read_blocks, path),) * 2,
    )


def of_listing(name: str, command: str, reader: Reader, fact: str) -> Workload:
    work = f"`{command}` over {listing.OBJECTS:,} objects"
    bucket = listing.listing_bucket
    return Workload(name, work, listing.OBJECTS, "names/s", bucket, reader, fact, on_gcsfuse, 1.0)


WORKLOADS = [
    of_zarr("zarr", "", read_whole, 1.2),
    of_zarr("downsample", "downsample=4,4,4", downsampled, 1.0),
    of_zarr("cast", "cast=float32", as_float32, 1.0),
    Workload(
        "patches",
        f"{views.PATCHES:,} patches of 64³, {views.THREADS} threads",
        views.PATCHES,
        "patches/s",
        views.patches_bucket,
        partial(views.read_patches, 1),
        "patches",
        partial(by_tensorstore, views.patches_of, cache=2 * GIB),
        0.8,
        list(map(views.patch_path, views.corners(1))),
        (partial(views.read_patches, 1), partial(views.read_patches, TEN)),
    ),
    Workload(
        "dd",
        "1 GiB object, `dd bs=1M`",
        GIB / 1e6,
        "MB/s",
        mount.object_bucket,
        partial(mount.read_dd, "big.bin"),
        "all",
        on_gcsfuse,
        1.5,
    ),
    Workload(
        "load-file",
        "537 MB safetensors, `load_file`",
        checkpoints.MODEL_BYTES / 1e6,
        "MB/s",
        checkpoints.checkpoint_bucket,
        partial(checkpoints.read_load_file, checkpoints.MODEL),
        "all",
        on_gcsfuse,
        2.5,
    ),
    Workload(
        "records",
        "Shuffled epoch, `stream.tar`",
        records.COUNT,
        "records/s",
        records.records_bucket,
        records.read_stream,
        "epoch",
        by_granular,
        1.5,
        [records.STREAM],
    ),
    of_listing("ls", "ls -l", listing.read_ls, "sizes"),
    of_listing("find", "find", listing.read_find, "names"),
]
