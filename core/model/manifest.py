"""What a checkpoint's header says, held compactly, since it may name half a million tensors."""

import bisect
import copy
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from arrayfs.core.model.tensor import Checksum, Tensor

TENSOR_BYTES = 2000
"""About what a `Tensor` takes in memory, with the function that opens it."""
_CHECKSUM_BYTES = 1200  # With the entry of an archive's directory that it keeps alive.
_VALUE_BYTES = 100


class TensorTable:
    """Tensors with distinct names, in the order in which they are best read.

    The names are packed end to end, and `make` builds the tensor of a row when it is asked for.
    """

    def __init__(self, names: Sequence[str], make: Callable[[int, str], Tensor], size: int) -> None:
        """`size` is the memory that `make` keeps alive."""
        encoded = [name.encode(errors="surrogatepass") for name in names]
        self._text = b"".join(encoded)
        self._starts = array("q", itertools.accumulate(map(len, encoded), initial=0))
        self._sorted = array("i", sorted(range(len(names)), key=names.__getitem__))
        self._make = make
        self.footprint = size + len(self._text) + 12 * len(names)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], size: int = 0) -> "TensorTable":
        """`size` is the memory of any values that the tensors hold."""
        size += sum(TENSOR_BYTES * max(1, len(each.checksums)) for each in tensors)
        return cls([tensor.name for tensor in tensors], lambda row, _: tensors[row], size)

    def __len__(self) -> int:
        return len(self._sorted)

    def __getitem__(self, row: int) -> Tensor:
        return self._make(row, self.name(row))

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def name(self, row: int) -> str:
        return self._text[self._starts[row] : self._starts[row + 1]].decode(errors="surrogatepass")

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def starting_with(self, prefix: str) -> Iterator[int]:
        """The rows whose names start so, in the order of the names."""
        for at in range(bisect.bisect_left(self._sorted, prefix, key=self.name), len(self)):
            if not self.name(row := self._sorted[at]).startswith(prefix):
                return
            yield row

    def find(self, name: str) -> Tensor | None:
        row = next(self.starting_with(name), None)
        return self[row] if row is not None and self.name(row) == name else None

    def take(self, rows: Iterable[int]) -> "TensorTable":
        kept = array("i", rows)
        names = [self.name(row) for row in kept]
        return TensorTable(names, lambda row, _: self[kept[row]], self.footprint + 4 * len(kept))

    def map(self, change: Callable[[Tensor], Tensor]) -> "TensorTable":
        """`change` must keep the name."""
        table = copy.copy(self)
        table._make = lambda row, name: change(self._make(row, name))
        return table

    @classmethod
    def chain(cls, tables: Sequence["TensorTable"]) -> "TensorTable":
        starts = [0, *itertools.accumulate(map(len, tables))]

        def make(row: int, name: str) -> Tensor:
            at = bisect.bisect_right(starts, row) - 1
            return tables[at]._make(row - starts[at], name)

        names = [name for table in tables for name in table.names()]
        return cls(names, make, sum(table.footprint for table in tables))


@dataclass(frozen=True, eq=False)
class Manifest:
    tensors: TensorTable
    metadata: Mapping[str, Any] = field(default_factory=dict)
    carried: Mapping[str, str] = field(default_factory=dict)
    """The metadata that a converted file gets."""
    checksums: Sequence[Checksum] = ()
    """The checksums that belong to no tensor."""

    @property
    def footprint(self) -> int:
        """About how much memory it takes."""
        texts = sum(
            _VALUE_BYTES + len(key) + len(str(value)) for key, value in self.metadata.items()
        )
        return self.tensors.footprint + texts + _CHECKSUM_BYTES * len(self.checksums)
