"""Checksums of the blocks of a cached file, and reading part of one with its blocks checked."""

import os
import struct
from collections.abc import Sequence

from isal.isal_zlib import crc32  # Several times as fast as our CRC-32C, and it frees the GIL.

from arrayfs.core.base.limits import KiB
from arrayfs.core.runtime.buffers import Bytes

BLOCK = 256 * KiB


def checksums(parts: Sequence[Bytes], identity: bytes, offset: int) -> bytes:
    """One for each block of the joined `parts`, which lie at `offset` in the object `identity`.

    Both go into every checksum, so the right bytes of another place or version do not pass.
    """
    seed = crc32(identity)
    sums: list[int] = []
    position = 0
    for whole in parts:
        part = memoryview(whole)
        while part:
            if position % BLOCK == 0:
                sums.append(crc32(struct.pack("<Q", offset + position), seed))
            taken = part[: BLOCK - position % BLOCK]
            sums[-1] = crc32(taken, sums[-1])
            part, position = part[len(taken) :], position + len(taken)
    return struct.pack(f"<{len(sums)}I", *sums)


def read_checked(
    descriptor: int, held: range, stored: bytes, identity: bytes, start: int, out: memoryview
) -> bool:
    """Fill `out` with the object's bytes from `start`, out of a file that holds `held` of them."""
    skip, stop = start - held.start, start - held.start + len(out)
    first, last = skip - skip % BLOCK, min(len(held), stop + -stop % BLOCK)
    parts = [memoryview(bytearray(skip - first)), out, memoryview(bytearray(last - stop))]
    if os.preadv(descriptor, parts, first) != last - first:
        return False
    expected = stored[first // BLOCK * 4 : -(-last // BLOCK) * 4]
    return checksums(parts, identity, held.start + first) == expected
