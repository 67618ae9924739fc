"""The work that is raced against peers: its data, its reader, its peers and its targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import tensorstore as ts

from scripts.benchmarks import checkpoints, formats, listing, mount, peers, records, views
from scripts.benchmarks import small_chunks as small
from scripts.benchmarks.harness import Bench, Bucket, Run
from scripts.benchmarks.mount import GIB, MIB, read_blocks, read_npy
from scripts.benchmarks.servers import Place, Source, gcsfuse
from scripts.benchmarks.timing import Reading, room_for

Reader = Callable[[Any], Reading]
Peers = Mapping[str, Callable[[], Run]]
Rival = Callable[["Trial"], Peers]
"""One peer in each of its settings. The fastest counts."""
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
    """Takes the mount point, or the `Source` if the workload is not `mounted`."""
    fact: str
    """The bucket's name for the checksum of what is read."""
    rivals: Mapping[Rival, float | None] = field(default_factory=dict)
    """Each with the multiple of its speed that we must reach, if there is one."""
    files: Sequence[str] = ()
    """What is read, if that is not the bucket as it is."""
    growing: tuple[Reader, Reader] | None = None
    """Readers of the usual size and of ten times that, if `reader` will not do."""
    place: Place = Place.STORE
    mounted: bool = True
    size: int = 0
    """The bytes that are read, once decoded."""
    chunks: int = 0
    loop_seconds: float | None = None
    """The most CPU that the event loop may use."""


@dataclass(frozen=True)
class Trial:
    """A workload whose data is built and served."""

    workload: Workload
    bench: Bench
    bucket: Bucket
    source: Source

    @property
    def expected(self) -> str:
        return self.bucket.facts[self.workload.fact]

    def in_process(self, reader: Callable[[], Reading]) -> Callable[[], Run]:
        return partial(self.bench.measure, reader, self.expected)


@dataclass(frozen=True)
class Volume:
    title: str
    bucket: Callable[[Bench, int], Bucket]
    driver: str
    key: str
    size: int
    chunk_bytes: int


def on_gcsfuse(trial: Trial) -> Peers:
    def run() -> Run:
        with gcsfuse(trial.bench.store, trial.bucket.name) as mounted:
            reader = partial(trial.workload.reader, mounted.path)
            return trial.bench.measure(reader, trial.expected, mounted)

    return {"gcsfuse, fast setting": run}


def by_granular(trial: Trial) -> Peers:
    run = partial(records.over_gcsfuse, trial.bench, trial.bucket, True)
    return {"Granular on gcsfuse, fast setting": run}


def by_tensorstore(
    volume: Volume, read: Callable[[Any], Any], touch: int, trial: Trial, cache: int = 0
) -> Peers:
    spec = partial(peers.tensorstore_spec, trial.source, volume.driver, volume.key)
    return {
        peers.tensorstore_name(limit): trial.in_process(
            partial(peers.read_with_tensorstore, partial(spec, limit, cache), read, touch)
        )
        for limit in peers.REQUEST_LIMITS[trial.workload.place]
    }


def by_zarrs(volume: Volume, touch: int, trial: Trial) -> Peers:
    path = str(trial.bucket.path / volume.key)
    return {peers.ZARRS: trial.in_process(partial(peers.read_with_zarrs, path, touch))}


def downsampled(array: Any) -> Any:
    return peers.read_whole(ts.downsample(array, [4, 4, 4], "mean"))


def reversed_axes(array: Any) -> Any:
    return peers.read_whole(array.T)


def as_float32(array: Any) -> Any:
    return peers.read_whole(array.astype(ts.float32))


# What TensorStore does for each view, and the size of the result as a multiple of the volume's.
VIEWS: dict[str, tuple[Callable[[Any], Any], float]] = {
    "": (peers.read_whole, 1),
    "downsample=4,4,4": (downsampled, 1 / 64),
    "cast=float32": (as_float32, 2),
    small.AS_STORED: (reversed_axes, 1),
}


def of_volume(
    name: str,
    volume: Volume,
    place: Place,
    at_least: float | None,
    view: str = "",
    *,
    zarrs: float | None = None,
    loop_seconds: float | None = None,
) -> Workload:
    """`numpy.load` through a mount. zarrs takes part wherever it reads the same local zarr."""
    read, growth = VIEWS[view]
    result = int(volume.size * growth)
    folder, touch = Path(f"{volume.key}@", view), room_for(result)
    rivals: dict[Rival, float | None] = {partial(by_tensorstore, volume, read, touch): at_least}
    if place is Place.LOCAL and volume.driver == "zarr3" and not view:
        rivals[partial(by_zarrs, volume, touch)] = zarrs
    # Ten times the array does not fit in a reader's memory, so that is read in blocks.
    in_blocks = partial(read_blocks, str(folder / "data.raw"))
    return Workload(
        name,
        ", ".join(filter(None, [volume.title, view and f"`{view}`", place.value])),
        volume.size / 1e6,
        "MB/s",
        volume.bucket,
        partial(read_npy, str(folder / "data.npy"), touch=touch),
        view or "all",
        rivals,
        [str(folder / "data.npy")],
        (partial(in_blocks, touch=touch), partial(in_blocks, touch=room_for(TEN * result))),
        place,
        size=volume.size,
        chunks=volume.size // volume.chunk_bytes,
        loop_seconds=loop_seconds,
    )


def in_python(
    name: str,
    volume: Volume,
    at_least: float | None,
    place: Place = Place.LOCAL,
    view: str = "",
    **targets: float,
) -> Workload:
    return replace(
        of_volume(name, volume, place, at_least, view, **targets),
        work=f"{volume.title}, {place.value}, from Python",
        reader=partial(
            peers.read_with_arrayfs,
            f"{volume.key}@/{view}" if view else volume.key,
            room_for(volume.size),
        ),
        mounted=False,
    )


def of_large(name: str, how: str, reader: Reader, file: str) -> Workload:
    """Another way to read the large zarr. No library does that, so see `--baseline`."""
    usual = of_volume(name, LARGE, Place.LOCAL, 0)
    path, work = f"{LARGE.key}@/{file}", f"{usual.work}, {how}"
    return replace(usual, work=work, reader=partial(reader, path), rivals={}, files=[path])


def of_object(name: str, block: str, rivals: Mapping[Rival, float]) -> Workload:
    work, reader = f"1 GiB object, `dd bs={block}`", partial(mount.read_dd, "big.bin", block=block)
    bucket = mount.object_bucket
    return Workload(name, work, GIB / 1e6, "MB/s", bucket, reader, "all", rivals, size=GIB)


def of_listing(name: str, command: str, reader: Reader, fact: str) -> Workload:
    work = f"`{command}` over {listing.OBJECTS:,} objects"
    bucket, rivals = listing.listing_bucket, {on_gcsfuse: 1.0}
    return Workload(name, work, listing.OBJECTS, "names/s", bucket, reader, fact, rivals)


LARGE = Volume("1 GiB zarr", mount.zarr_bucket, "zarr3", "vol.zarr", GIB, 2 * prod(mount.CHUNKS))
SMALL = Volume("256 MiB zarr, 32³ chunks", small.zarr_bucket, "zarr3", "vol", 256 * MIB, 32**3)
SHARDS = replace(SMALL, title="256 MiB zarr, 32³ chunks in shards", bucket=small.shards_bucket)
PRECOMPUTED = Volume(
    "256 MiB precomputed, 64³ chunks",
    small.precomputed_bucket,
    "neuroglancer_precomputed",
    "vol",
    256 * MIB,
    64**3,
)
N5 = Volume("512 MiB N5, gzip", formats.n5_bucket, "n5", "vol", 512 * MIB, 2 * 64**3)
SEGMENTATION = Volume(
    "512 MiB sharded precomputed, compressed_segmentation",
    formats.segmentation_bucket,
    "neuroglancer_precomputed",
    "vol",
    512 * MIB,
    8 * 64**3,
)
LARGE_LOOP_SECONDS, SMALL_LOOP_SECONDS = 0.155, 0.36

_ALL = [
    of_volume("zarr", LARGE, Place.STORE, 1.2, loop_seconds=LARGE_LOOP_SECONDS),
    of_volume("zarr-tls", LARGE, Place.TLS, 1.0, loop_seconds=LARGE_LOOP_SECONDS),
    of_volume("zarr-local", LARGE, Place.LOCAL, 1.1, zarrs=0.75, loop_seconds=LARGE_LOOP_SECONDS),
    of_volume("small-tls", SMALL, Place.TLS, 1.0, loop_seconds=SMALL_LOOP_SECONDS),
    of_volume("small-local", SMALL, Place.LOCAL, 1.0, loop_seconds=SMALL_LOOP_SECONDS),
    of_volume("shards", SHARDS, Place.STORE, 0.7),
    of_volume("shards-tls", SHARDS, Place.TLS, 1.0),
    of_volume("shards-local", SHARDS, Place.LOCAL, 1.0),
    of_volume("precomputed-tls", PRECOMPUTED, Place.TLS, 1.0, small.AS_STORED),
    of_volume("precomputed-local", PRECOMPUTED, Place.LOCAL, 1.0, small.AS_STORED),
    of_volume("precomputed-xyz", PRECOMPUTED, Place.LOCAL, 1.0),
    of_volume("n5", N5, Place.STORE, 0.7),
    of_volume("segmentation", SEGMENTATION, Place.STORE, 0.7),
    in_python("python-large", LARGE, 1.5),
    in_python("python-small", SMALL, 1.2, loop_seconds=SMALL_LOOP_SECONDS),
    # Beside `shards-tls` and `precomputed-tls`, these show what the mount itself costs.
    in_python("python-shards-tls", SHARDS, None, Place.TLS),
    in_python("python-precomputed-tls", PRECOMPUTED, None, Place.TLS, small.AS_STORED),
    of_volume("downsample", LARGE, Place.STORE, 1.2, "downsample=4,4,4"),
    of_volume("cast", LARGE, Place.STORE, 1.0, "cast=float32"),
    of_large("zarr-8k", "`dd bs=8K`", partial(mount.read_dd, block="8K"), "data.raw"),
    of_large("zarr-mmap", "mapped", mount.read_mapped, "data.npy"),
    Workload(
        "patches",
        f"{views.PATCHES:,} patches of 64³, {views.THREADS} threads",
        views.PATCHES,
        "patches/s",
        views.patches_bucket,
        partial(views.read_patches, 1),
        "patches",
        {partial(by_tensorstore, LARGE, views.patches_of, room_for(GIB), cache=2 * GIB): 1.0},
        list(map(views.patch_path, views.corners(1))),
        (partial(views.read_patches, 1), partial(views.read_patches, TEN)),
    ),
    of_object("dd", "1M", {on_gcsfuse: 3.0}),
    of_object("dd-8k", "8K", {}),
    Workload(
        "load-file",
        "537 MB safetensors, `load_file`",
        checkpoints.MODEL_BYTES / 1e6,
        "MB/s",
        checkpoints.checkpoint_bucket,
        partial(checkpoints.read_load_file, checkpoints.MODEL),
        "all",
        {on_gcsfuse: 2.5},
        size=checkpoints.MODEL_BYTES,
    ),
    Workload(
        "records",
        "Shuffled epoch, `stream.tar`",
        records.COUNT,
        "records/s",
        records.records_bucket,
        records.read_stream,
        "epoch",
        {by_granular: 2.0},
        [records.STREAM],
        size=records.COUNT * records.RECORD_BYTES,
    ),
    of_listing("ls", "ls -l", listing.read_ls, "sizes"),
    of_listing("find", "find", listing.read_find, "names"),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
