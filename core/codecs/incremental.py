"""Decompressors that work a piece at a time, for streams too long to hold."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from arrayfs.core.base.errors import Damaged
from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.codecs.compression import zstd
from arrayfs.core.runtime.buffers import Bytes

RAW_DEFLATE = -zlib.MAX_WBITS
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FED_BYTES = 32 * KiB  # zlib keeps a copy of the input that it has not used.


class Decompressor(ABC):
    name: str
    state_bytes: int
    """About how much memory it holds."""

    @property
    @abstractmethod
    def is_at_end(self) -> bool:
        """Whether the input so far is a whole stream, or several."""

    @abstractmethod
    def decompress(self, data: Bytes, most: int) -> tuple[bytes, int]:
        """Up to `most` bytes, and how much of `data` was used. Raises Damaged."""

    def copy(self) -> "Decompressor | None":
        """None if the library cannot copy its state."""
        return None


@dataclass
class Inflater(Decompressor):
    """With headers, several streams may follow each other, and zeros may pad them."""

    window: int
    _state: Any = None
    name = "deflate"
    state_bytes = 48 * KiB + _FED_BYTES

    def __post_init__(self) -> None:
        self._state = self._state or zlib.decompressobj(self.window)

    @property
    def is_at_end(self) -> bool:
        return bool(self._state.eof)

    def copy(self) -> "Inflater":
        return Inflater(self.window, self._state if self._state.eof else self._state.copy())

    def decompress(self, data: Bytes, most: int) -> tuple[bytes, int]:
        parts, used = [], 0
        while most:
            fed = data[used : used + _FED_BYTES]
            if self._state.eof:
                if not fed or self.window == RAW_DEFLATE:
                    break
                if not bytes(fed).strip(b"\0"):
                    used += len(fed)
                    continue
                self._state = zlib.decompressobj(self.window)
            try:
                parts.append(self._state.decompress(fed, most))
            except zlib.error as error:
                raise Damaged(f"the deflate data is damaged: {error}") from error
            most -= len(parts[-1])
            left = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            used += len(fed) - len(left)
            if not fed:
                break
        return b"".join(parts), used


class ZstdDecompressor(Decompressor):
    """Several frames may follow each other."""

    name = "zstd"
    state_bytes = 4 * MiB  # The window at the usual levels, and unused input.

    def __init__(self) -> None:
        self._state = zstd.ZstdDecompressor()

    @property
    def is_at_end(self) -> bool:
        return self._state.eof

    def decompress(self, data: Bytes, most: int) -> tuple[bytes, int]:
        parts, used = [], 0
        while most:
            fed: Bytes = self._state.unused_data
            if not fed and (self._state.eof or self._state.needs_input):
                if used == len(data):
                    break
                fed, used = data, len(data)
            if self._state.eof:
                self._state = zstd.ZstdDecompressor()
            try:
                parts.append(self._state.decompress(fed, most))
            except zstd.ZstdError as error:
                raise Damaged(f"the zstd data is damaged: {error}") from error
            most -= len(parts[-1])
        return b"".join(parts), used
