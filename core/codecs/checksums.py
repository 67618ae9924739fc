"""CRC-32C, the Castagnoli checksum, which is not zlib's."""

from arrayfs.core.native import crc32c as crc32c
from arrayfs.core.runtime.buffers import Bytes


def mask(crc: int) -> int:
    """A CRC as TensorFlow and LevelDB store it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def masked_crc32c(data: Bytes) -> int:
    return mask(crc32c(data))
