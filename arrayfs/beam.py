"""Apache Beam transforms that read and write an array by chunk. Needs `arrayfs[beam]`."""

from arrayfs.core.api.arrays.with_beam import ReadChunks as ReadChunks
from arrayfs.core.api.arrays.with_beam import WriteChunks as WriteChunks

__all__ = ["ReadChunks", "WriteChunks"]
