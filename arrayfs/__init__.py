"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

import importlib
from typing import TYPE_CHECKING

from arrayfs.core.base import __version__ as __version__

if TYPE_CHECKING:
    from arrayfs.core.api.arrays.array import LazyArray as LazyArray
    from arrayfs.core.api.arrays.constructors import computed as computed
    from arrayfs.core.api.arrays.constructors import create as create
    from arrayfs.core.api.arrays.constructors import open as open
    from arrayfs.core.api.arrays.futures import Future as Future
    from arrayfs.core.api.arrays.transactions import Transaction as Transaction
    from arrayfs.core.api.arrays.transactions import transaction as transaction
    from arrayfs.core.api.checkpoints import load_checkpoint as load_checkpoint
    from arrayfs.core.api.checkpoints import save_checkpoint as save_checkpoint
    from arrayfs.core.api.checkpoints import save_tensors as save_tensors
    from arrayfs.core.api.datasets.dataset import VersionedDataset as VersionedDataset
    from arrayfs.core.api.records.loader import Loader as Loader
    from arrayfs.core.api.records.reader import DatasetReader as DatasetReader
    from arrayfs.core.api.records.writer import DatasetWriter as DatasetWriter
    from arrayfs.core.base.errors import ArrayfsError as ArrayfsError
    from arrayfs.core.base.errors import BadRequest as BadRequest
    from arrayfs.core.base.errors import Changed as Changed
    from arrayfs.core.base.errors import Damaged as Damaged
    from arrayfs.core.base.errors import Denied as Denied
    from arrayfs.core.base.errors import Exists as Exists
    from arrayfs.core.base.errors import NotFound as NotFound
    from arrayfs.core.base.errors import ReadOnly as ReadOnly
    from arrayfs.core.base.errors import StoreFailed as StoreFailed
    from arrayfs.core.base.errors import TimedOut as TimedOut
    from arrayfs.core.base.errors import TooLarge as TooLarge
    from arrayfs.core.base.errors import Uncertain as Uncertain
    from arrayfs.core.datasets.values import Box as Box
    from arrayfs.core.datasets.values import Link as Link
    from arrayfs.core.datasets.values import Media as Media
    from arrayfs.core.datasets.values import Polygon as Polygon
    from arrayfs.core.formats.descriptor import Format as Format
    from arrayfs.core.formats.partitioned.parts import Part as Part
    from arrayfs.core.model.array import Array as Array
    from arrayfs.core.model.computed import map_chunks as map_chunks
    from arrayfs.core.model.content import Verb as Verb
    from arrayfs.core.model.strided import dense_array as dense_array

# Each is imported at first use, so that the command starts without NumPy.
_NAMES = {
    "api.arrays.array": "LazyArray",
    "api.arrays.futures": "Future",
    "api.arrays.constructors": "computed create open",
    "api.arrays.transactions": "Transaction transaction",
    "api.checkpoints": "load_checkpoint save_checkpoint save_tensors",
    "api.datasets.dataset": "VersionedDataset",
    "api.records.loader": "Loader",
    "api.records.reader": "DatasetReader",
    "api.records.writer": "DatasetWriter",
    "base.errors": "ArrayfsError BadRequest Changed Damaged Denied Exists NotFound ReadOnly "
    "StoreFailed TimedOut TooLarge Uncertain",
    "datasets.values": "Box Link Media Polygon",
    "formats.descriptor": "Format",
    "formats.partitioned.parts": "Part",
    "model.array": "Array",
    "model.computed": "map_chunks",
    "model.content": "Verb",
    "model.strided": "dense_array",
}
_MODULES = {name: f"arrayfs.core.{at}" for at, names in _NAMES.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'arrayfs' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
