"""The limits past which work is refused. docs/limits.md explains each."""

from arrayfs.core.base.errors import TooLarge

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

METADATA_BYTES = 64 * MiB
CONTAINERS = 1_500_000
RANK = 32
ELEMENT_BYTES = 16 * MiB
CHUNK_BYTES = 2 * GiB
CODECS = 16
REWRITTEN_BYTES = 4 * GiB
CONFLICT_SECONDS = 300
SHARD_NESTING = 8
SHARD_INDEX_BYTES = 256 * MiB
ZIP_DIRECTORY_BYTES = 16 * MiB
NPY_HEADER_BYTES = 256 * KiB
TENSOR_HEADER_BYTES = 100_000_000
TENSORS = 500_000
TENSOR_SLICES = 10_000
PICKLE_STEPS = 5_000_000
OCDBT_TREE_BYTES = 512 * MiB
AGGREGATE_BYTES = 1 * GiB
VIEW_DEPTH = 64
NESTED_INSIDES = 8
SAVED_VIEW_BYTES = 1 * MiB
SAVED_VIEW_PATHS = 10_000
SAVED_VIEW_NESTING = 8
WILDCARD_NAMES = 1_000_000
HALO_BYTES = 256 * MiB
ENCODED_BYTES = 256 * MiB
PNG_ROW_BYTES = 4 * MiB
CSV_VALUES = 1 << 24
READ_CHUNKS = 100_000
READ_BYTES = 128 * GiB
SORTED_BLOCK_BYTES = 32 * MiB
SKIPPED_BYTES = 1 * GiB
FILE_BYTES = (1 << 63) - 1
OBJECT_BYTES = 5 << 40
NAME_BYTES = 255
TRACE_STEPS = 100_000
COLUMNS = 10_000
SHARDS = 100_000
LISTED_RECORDS = 2_000_000
SEQUENCE_ITEMS = 500_000
VALUE_BYTES = 1 * GiB
VALUE_NESTING = 100
TEXT_ROW_BYTES = 64 * MiB
SIZED_VALUES = 2_000_000
SIZED_BYTES = 4 * GiB
INDEXED_STREAM_VALUES = 50_000_000  # The first record waits for 8 bytes of index for each.
SIZED_STREAM_VALUES = 50_000  # Less than for `data.*`, since the first record waits for the size.
SIZED_STREAM_BYTES = 4 * MiB
ROW_BYTES = 16 * MiB
PAGE_BYTES = 64 * MiB
TRACE_SECONDS = 3600


def human_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} EiB"


def check_size(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"{subject}: its size, {human_size(size)}, is over the limit of {human_size(limit)}"
        )
