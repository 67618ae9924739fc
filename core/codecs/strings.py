"""Chunks of strings of variable length, as numcodecs' `vlen-utf8` and `vlen-bytes` store them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged
from arrayfs.core.codecs.chunks import ChunkCodec, Shape
from arrayfs.core.codecs.specs import Codec, Pipeline
from arrayfs.core.numeric.dtypes import BYTES, STRING
from arrayfs.core.runtime.buffers import Bytes

STRING_CODECS = {"vlen-utf8": STRING, "vlen-bytes": BYTES}
_USUAL_BYTES = 128  # A short string as a Python object, with its pointer.


@dataclass(frozen=True)
class StringCodec(ChunkCodec):
    """A count, then the length and the bytes of each string; then any codecs on those bytes."""

    shape: Shape
    name: str
    order: Shape
    """The order of axes in which the strings are stored."""
    pipeline: Pipeline

    @classmethod
    def of(
        cls, shape: Shape, name: str, order: Sequence[int], codecs: Sequence[Codec]
    ) -> "StringCodec":
        return cls(shape, name, tuple(order), Pipeline(codecs, limits.ENCODED_BYTES, exact=False))

    @property
    def stored_size(self) -> int:
        return self.pipeline.stored_size

    @property
    def working_size(self) -> int:
        return math.prod(self.shape) * _USUAL_BYTES

    def decode(self, data: Bytes, extent: Shape) -> NDArray[Any]:
        data, count = self.pipeline.decode(data), math.prod(self.shape)
        # numcodecs allocates for the stated count before it looks at the data.
        if (stated := int.from_bytes(data[:4], "little")) != count:
            raise Damaged(f"wrong size: it holds {stated} strings, not {count}")
        if len(data) < 4 + 4 * count:
            raise Damaged(f"truncated: {len(data)} bytes cannot hold {count} strings")
        codec = numcodecs.VLenUTF8() if self.name == "vlen-utf8" else numcodecs.VLenBytes()
        try:
            flat: NDArray[Any] = codec.decode(data)
        except (ValueError, SystemError) as error:
            raise Damaged(f"its strings are damaged or truncated ({error})") from error
        stored = flat.reshape([self.shape[axis] for axis in self.order])
        return stored.transpose(np.argsort(self.order))
