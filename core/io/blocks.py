"""A file that is decoded in blocks of one size."""

from abc import abstractmethod

from arrayfs.core.base.limits import MiB
from arrayfs.core.io.file import File
from arrayfs.core.runtime.buffers import Bytes

BLOCK = 4 * MiB


class BlockFile(File):
    @abstractmethod
    async def block(self, number: int) -> bytes:
        """All but the last have `BLOCK` bytes."""

    async def read(self, offset: int, size: int) -> Bytes:
        stop, parts = min(offset + size, self.size), []
        while offset < stop:
            number, skip = divmod(offset, BLOCK)
            parts.append(memoryview(await self.block(number))[skip : skip + stop - offset])
            offset += len(parts[-1])
        return parts[0] if len(parts) == 1 else b"".join(parts)
