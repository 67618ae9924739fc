"""Other array formats: N5 and sharded precomputed segmentations."""

import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray

from scripts.benchmarks.harness import Bench, Bucket, case
from scripts.benchmarks.mount import read_small_npy, requests
from scripts.benchmarks.report import Figure, Row
from scripts.benchmarks.timing import checksum

IMAGE_SHAPE, LABELS_SHAPE, CHUNK = (512, 512, 1024), (512, 512, 256), (64, 64, 64)

HEMIBRAIN = (34432, 39552, 41408)
# A little of one shard is stored. The patch is off the chunk grid, where four minishards meet.
CORNER, STORED_SHAPE = (20736, 20736, 20480), (512, 512, 128)
PATCH_START, PATCH_SIDE = (190, 190, 40), 100
# Room for `info`, a listing or two and the indexes.
INDEX_BYTES = 4 << 10


def image() -> NDArray[np.uint16]:
    """Noise over flat runs, which compresses to about a half, as microscopy does."""
    random = np.random.default_rng(3)
    runs = random.integers(0, 64, IMAGE_SHAPE, np.uint16).reshape(-1, 32)
    runs += random.integers(0, 4, (len(runs), 1), np.uint16) << 8
    return runs.reshape(IMAGE_SHAPE)


def segments(shape: tuple[int, int, int]) -> NDArray[np.uint64]:
    """Cells some 20 voxels wide with wavy walls, so that a block holds 1 to 8 labels or so."""
    random = np.random.default_rng(4)
    ids = random.integers(1, 1 << 40, (64, 64, 64), np.uint64)
    y, z = np.ogrid[: shape[1], : shape[2]]
    volume = np.empty((*shape, 1), np.uint64)
    for x in range(shape[0]):
        waves = x + 5 * np.sin(y / 9), y + 5 * np.sin(z / 11), z + 5 * np.sin(x / 7)
        volume[x, ..., 0] = ids[tuple((wave // 20).astype(int) for wave in waves)]
    return volume


def create(folder: Path, driver: str, **spec: Any) -> Any:
    store = {"driver": "file", "path": f"{folder}/vol/"}
    return ts.open({"driver": driver, "kvstore": store, **spec}, create=True).result()


def fill(array: Any, values: NDArray[Any]) -> dict[str, Any]:
    # In one transaction each shard is written once.
    with ts.Transaction() as transaction:
        array.with_transaction(transaction).write(values).result()
    return {"all": checksum(values)}


def build_n5(folder: Path) -> dict[str, Any]:
    metadata = {
        "dimensions": IMAGE_SHAPE,
        "blockSize": CHUNK,
        "dataType": "uint16",
        "compression": {"type": "gzip", "level": 1},
    }
    return fill(create(folder, "n5", metadata=metadata), image())


def create_segmentation(folder: Path, size: tuple[int, int, int], *bits: int) -> Any:
    sharding = {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": "identity",
        "minishard_index_encoding": "gzip",
        "data_encoding": "gzip",
        **dict(zip(("preshift_bits", "minishard_bits", "shard_bits"), bits, strict=True)),
    }
    return create(
        folder,
        "neuroglancer_precomputed",
        multiscale_metadata={"type": "segmentation", "data_type": "uint64", "num_channels": 1},
        scale_metadata={
            "size": size,
            "resolution": [8, 8, 8],
            "chunk_size": CHUNK,
            "encoding": "compressed_segmentation",
            "compressed_segmentation_block_size": [8, 8, 8],
            "sharding": sharding,
        },
    )


def build_segmentation(folder: Path) -> dict[str, Any]:
    return fill(create_segmentation(folder, LABELS_SHAPE, 3, 3, 2), segments(LABELS_SHAPE))


def build_hemibrain(folder: Path) -> dict[str, Any]:
    values = segments(STORED_SHAPE)
    corner = tuple(slice(at, at + size) for at, size in zip(CORNER, STORED_SHAPE, strict=True))
    fill(create_segmentation(folder, HEMIBRAIN, 9, 6, 15)[corner], values)
    x, y, z = PATCH_START
    patch = values[x : x + PATCH_SIDE, y : y + PATCH_SIDE, z]
    # TensorStore's own reader of shards tells how large each stored chunk is.
    scale = json.loads((folder / "vol/info").read_text())["scales"][0]
    base = f"file://{folder}/vol/{scale['key']}/"
    raw = scale["sharding"] | {"data_encoding": "raw"}
    shards = ts.KvStore.open(
        {"driver": "neuroglancer_uint64_sharded", "base": base, "metadata": raw}
    ).result()
    sizes = [len(shards[chunk_id(cell).to_bytes(8, "big")]) for cell in patch_cells()]
    return {"patch": checksum(patch.copy()), "needed": sum(sizes)}


def patch_bounds() -> list[range]:
    x, y, z = (a + b for a, b in zip(CORNER, PATCH_START, strict=True))
    return [range(x, x + PATCH_SIDE), range(y, y + PATCH_SIDE), range(z, z + 1)]


def patch_cells() -> list[tuple[int, ...]]:
    return list(itertools.product(*({index // 64 for index in axis} for axis in patch_bounds())))


def chunk_id(cell: tuple[int, ...]) -> int:
    """Every axis of the hemibrain's grid has 10 bits, so this is the plain Morton code."""
    return sum((cell[axis] >> bit & 1) << 3 * bit + axis for bit in range(10) for axis in range(3))


def n5_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket("n5-1", build_n5)


def segmentation_bucket(bench: Bench, times: int = 1) -> Bucket:
    return bench.bucket("segmentation-1", build_segmentation)


@case
def hemibrain_patch(bench: Bench) -> Iterator[Row]:
    """A 100 by 100 patch of a sparse volume as large as the fly hemibrain: bytes and requests."""
    bucket = bench.bucket("hemibrain-1", build_hemibrain)
    x, y, z = patch_bounds()
    view = f"slice={x.start}:{x.stop},{y.start}:{y.stop},{z.start}"
    reader = partial(read_small_npy, f"vol@/{view}/data.npy")
    runs = bench.repeat(lambda: bench.cold(bucket, reader, bucket.facts["patch"]))
    work, needed, cells = "100×100 patch of the hemibrain", bucket.facts["needed"], patch_cells()
    fetched = Figure([run.counts["bytes"] / 1e3 for run in runs], "kB", digits=1)
    target = f"its {len(cells)} chunks, {needed / 1e3:.1f} kB, and their indexes"
    yield Row.limit(f"{work}: fetched", fetched, target, under=(needed + INDEX_BYTES) / 1e3)
    most = 4 + len({chunk_id(cell) >> 9 for cell in cells}) + len(cells)
    yield Row.limit(f"{work}: requests", requests(runs), f"{most} at most", under=most + 1)
