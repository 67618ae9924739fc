"""What every format says of a tensor. Listing needs no more, so nothing here is opened yet."""

import enum
import functools
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import Damaged, TooLarge, brief
from arrayfs.core.io.checked import Algorithm
from arrayfs.core.io.file import File
from arrayfs.core.model.array import Array
from arrayfs.core.numeric.dtypes import DType, ml_dtype


class Flaw(enum.Enum):
    """Why a tensor is not shown as an array."""

    NOT_NUMERIC = enum.auto()
    """Text and the like, which is bookkeeping rather than weights. Conversions leave it out."""
    PACKED = enum.auto()
    """Several elements share a byte. It opens as its bytes, so that it can be copied."""
    ABSENT = enum.auto()
    """An index names it, but no file holds it. Conversions leave it out."""
    UNSUPPORTED = enum.auto()
    DAMAGED = enum.auto()


@dataclass(frozen=True, slots=True)
class Checksum:
    """A stored checksum that only reading all its bytes can check."""

    subject: str
    algorithm: Algorithm
    expected: int
    size: int
    open: Callable[[], Awaitable[File]]
    """The bytes that it covers."""
    of_data: bool = False
    """Whether those are the tensor's `data.raw`, so that reading the tensor checks it."""


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    """A name, because importing ml_dtypes is slow."""
    shape: tuple[int, ...]
    open: Callable[[], Awaitable[Array]]
    slab: int = 1
    """In elements: C order is best cut at multiples of this, which share no compressed chunk."""
    checksums: Sequence[Checksum] = ()
    flaw: Flaw | None = None
    reason: str = ""
    """The sentence for `flaw`."""
    verbatim: tuple[File, int] | None = None
    """A file and offset at which its `data.raw` lies as it is, with no checksum to check."""

    @property
    def has_numbers(self) -> bool:
        """If not, no weights are lost by leaving it out."""
        return self.flaw not in (Flaw.NOT_NUMERIC, Flaw.ABSENT)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        """In bytes, unless it has a flaw other than being packed."""
        return self.elements * item_bits(self.dtype, self.flaw is Flaw.PACKED) // 8


def flawed(
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    flaw: Flaw,
    reason: str,
    checksums: Sequence[Checksum] = (),
) -> Tensor:
    async def refuse() -> Array:
        raise Damaged(reason)

    return Tensor(name, dtype, shape, refuse, checksums=checksums, flaw=flaw, reason=reason)


def dtype_named(name: str) -> DType:
    extended = ml_dtype(name)
    return np.dtype(name) if extended is None else extended


@functools.lru_cache(maxsize=256)
def item_bits(dtype: str, packed: bool = False) -> int:
    if found := re.match(r"(?:b?float|u?int|complex)(\d+)", dtype):
        return int(found[1]) if packed else max(8, int(found[1]))
    return 8 * np.dtype(dtype).itemsize


def is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def check_count(count: int) -> int:
    if count > limits.TENSORS:
        raise TooLarge(f"{count:,} tensors are over the limit of {limits.TENSORS:,}")
    return count


def check_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) > limits.RANK:
        raise TooLarge(
            f"tensor {brief(name)} has {len(shape)} axes, over the limit of {limits.RANK}"
        )
    if min(shape, default=0) < 0:
        raise Damaged(f"tensor {brief(name)} has a negative size in its shape")
    # The sizes of an empty tensor count too, as they do for NumPy.
    if math.prod(filter(None, shape)) > limits.FILE_BYTES // 16:
        raise Damaged(f"the shape of tensor {brief(name)} is too large for any file")
    return tuple(shape)
