"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

import importlib
from typing import TYPE_CHECKING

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

__version__ = "0.1.0"

# Each is imported at first use, so that the command starts without NumPy.
_MODULES = {
    "Array": "arrayfs.core.model.array",
    "ArrayfsError": "arrayfs.core.base.errors",
    "BadRequest": "arrayfs.core.base.errors",
    "Box": "arrayfs.core.datasets.values",
    "Changed": "arrayfs.core.base.errors",
    "Damaged": "arrayfs.core.base.errors",
    "DatasetReader": "arrayfs.core.api.records.reader",
    "DatasetWriter": "arrayfs.core.api.records.writer",
    "Denied": "arrayfs.core.base.errors",
    "Exists": "arrayfs.core.base.errors",
    "Format": "arrayfs.core.formats.descriptor",
    "Future": "arrayfs.core.api.arrays.futures",
    "LazyArray": "arrayfs.core.api.arrays.array",
    "Link": "arrayfs.core.datasets.values",
    "Loader": "arrayfs.core.api.records.loader",
    "Media": "arrayfs.core.datasets.values",
    "NotFound": "arrayfs.core.base.errors",
    "Part": "arrayfs.core.formats.partitioned.parts",
    "Polygon": "arrayfs.core.datasets.values",
    "ReadOnly": "arrayfs.core.base.errors",
    "StoreFailed": "arrayfs.core.base.errors",
    "TimedOut": "arrayfs.core.base.errors",
    "TooLarge": "arrayfs.core.base.errors",
    "Transaction": "arrayfs.core.api.arrays.transactions",
    "Uncertain": "arrayfs.core.base.errors",
    "Verb": "arrayfs.core.model.content",
    "VersionedDataset": "arrayfs.core.api.datasets.dataset",
    "computed": "arrayfs.core.api.arrays.constructors",
    "create": "arrayfs.core.api.arrays.constructors",
    "dense_array": "arrayfs.core.model.strided",
    "load_checkpoint": "arrayfs.core.api.checkpoints",
    "map_chunks": "arrayfs.core.model.computed",
    "open": "arrayfs.core.api.arrays.constructors",
    "save_checkpoint": "arrayfs.core.api.checkpoints",
    "save_tensors": "arrayfs.core.api.checkpoints",
    "transaction": "arrayfs.core.api.arrays.transactions",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'arrayfs' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
