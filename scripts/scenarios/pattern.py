"""Data in which every 8 bytes say which object, which version of it and which place they are from.

So any stretch that is read can be checked by itself, and a shifted, mixed, stale or zeroed one is
told from a right one.
"""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

WORD = 8
_SCRAMBLE = 0x9E3779B97F4A7C15  # Odd, so multiplying by it can be undone.
_UNSCRAMBLE = pow(_SCRAMBLE, -1, 1 << 64)
_VERSION_SHIFT, _OWNER_SHIFT = 28, 48
_VERSION_MASK = (1 << _OWNER_SHIFT - _VERSION_SHIFT) - 1


class Wrong(Exception):
    """The mount gave an answer that is not true."""


def places(count: int, first: int = 0) -> Words:
    return np.arange(first, first + count, dtype=np.uint64)


def words(owner: int, version: int, at: Words) -> Words:
    label = (owner + 1 << _OWNER_SHIFT) + (version << _VERSION_SHIFT)
    return (at + np.uint64(label)) * np.uint64(_SCRAMBLE)


def content(owner: int, size: int, version: int = 0, offset: int = 0) -> bytes:
    skipped = offset % WORD
    at = places(-(-(skipped + size) // WORD), offset // WORD)
    return words(owner, version, at).tobytes()[skipped : skipped + size]


def versions_in(found: Words, owner: int, at: Words) -> Words:
    """The version of each word. Raises Wrong unless it is the `owner`'s word of that place."""
    if found.shape != at.shape:
        raise Wrong(f"the shape is {found.shape}, not {at.shape}")
    versions = found * np.uint64(_UNSCRAMBLE) >> np.uint64(_VERSION_SHIFT) & np.uint64(
        _VERSION_MASK
    )
    expected = words(owner, 0, at + (versions << np.uint64(_VERSION_SHIFT)))
    if (wrong := np.flatnonzero(found != expected)).size:
        raise Wrong(f"{wrong.size} wrong words; at {at.flat[wrong[0]]}: {found.flat[wrong[0]]:#x}")
    return versions


def version_of(data: bytes, owner: int) -> int:
    """Going by its first word."""
    return int(versions_in(np.frombuffer(data[:WORD].ljust(WORD), np.uint64), owner, places(1))[0])


def expect(found: bytes, expected: bytes) -> None:
    if found != expected:
        pairs = enumerate(zip(found, expected, strict=False))
        first = next((at for at, (a, b) in pairs if a != b), min(len(found), len(expected)))
        raise Wrong(f"{len(found)} bytes, of {len(expected)} expected, differ from byte {first}")


def codec(name: str, **configuration: object) -> dict[str, object]:
    return {"name": name, "configuration": configuration}


LITTLE_ENDIAN = codec("bytes", endian="little")


def sharding(chunks: Sequence[int], codecs: Sequence[object]) -> dict[str, object]:
    return codec(
        "sharding_indexed", chunk_shape=chunks, codecs=codecs, index_codecs=[LITTLE_ENDIAN]
    )


def zarr_metadata(
    shape: Sequence[int], chunks: Sequence[int], codecs: Sequence[object], dtype: str = "uint64"
) -> bytes:
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": codec("regular", chunk_shape=chunks),
        "chunk_key_encoding": codec("default", separator="/"),
        "fill_value": 0,
        "codecs": codecs,
    }
    return json.dumps(metadata).encode()


def bag(records: Sequence[bytes]) -> bytes:
    return b"".join(records) + np.cumsum([len(r) for r in records], dtype="<u8").tobytes()


def safetensors(header: object, data: bytes = b"") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
