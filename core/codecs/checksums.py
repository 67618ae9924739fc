"""CRC-32C, the Castagnoli checksum, which is not zlib's."""

import google_crc32c
import numpy as np

from arrayfs.core.runtime.buffers import Bytes


def crc32c(data: Bytes, previous: int = 0) -> int:
    """Continues from `previous`, as `zlib.crc32` does."""
    # The library refuses a memoryview, but takes an array over the same bytes.
    buffer = data if isinstance(data, bytes) else np.frombuffer(data, np.uint8)
    return int(google_crc32c.extend(previous, buffer))


def mask(crc: int) -> int:
    """A CRC as TensorFlow and LevelDB store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def masked_crc32c(data: Bytes) -> int:
    return mask(crc32c(data))
