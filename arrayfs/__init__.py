"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arrayfs.core.arrays.array import Array as Array
    from arrayfs.core.arrays.computed import map_chunks as map_chunks
    from arrayfs.core.checkpoints.saving.api import load_checkpoint as load_checkpoint
    from arrayfs.core.checkpoints.saving.api import save_checkpoint as save_checkpoint
    from arrayfs.core.checkpoints.saving.api import save_tensors as save_tensors
    from arrayfs.core.checkpoints.saving.parts import Part as Part
    from arrayfs.core.content import Verb as Verb
    from arrayfs.core.datasets.python import VersionedDataset as VersionedDataset
    from arrayfs.core.datasets.values import Box as Box
    from arrayfs.core.datasets.values import Link as Link
    from arrayfs.core.datasets.values import Media as Media
    from arrayfs.core.datasets.values import Polygon as Polygon
    from arrayfs.core.errors import ArrayfsError as ArrayfsError
    from arrayfs.core.errors import BadRequest as BadRequest
    from arrayfs.core.errors import Changed as Changed
    from arrayfs.core.errors import Damaged as Damaged
    from arrayfs.core.errors import Denied as Denied
    from arrayfs.core.errors import Exists as Exists
    from arrayfs.core.errors import NotFound as NotFound
    from arrayfs.core.errors import ReadOnly as ReadOnly
    from arrayfs.core.errors import StoreFailed as StoreFailed
    from arrayfs.core.errors import TimedOut as TimedOut
    from arrayfs.core.errors import TooLarge as TooLarge
    from arrayfs.core.errors import Uncertain as Uncertain
    from arrayfs.core.python.array import LazyArray as LazyArray
    from arrayfs.core.python.futures import Future as Future
    from arrayfs.core.python.opening import computed as computed
    from arrayfs.core.python.opening import create as create
    from arrayfs.core.python.opening import open as open
    from arrayfs.core.python.transactions import Transaction as Transaction
    from arrayfs.core.python.transactions import transaction as transaction
    from arrayfs.core.records.python.loader import Loader as Loader
    from arrayfs.core.records.python.reader import DatasetReader as DatasetReader
    from arrayfs.core.records.python.writer import DatasetWriter as DatasetWriter

__version__ = "0.1.0"

# Each is imported at first use, so that the command starts without NumPy.
_MODULES = {
    "Array": "arrayfs.core.arrays.array",
    "ArrayfsError": "arrayfs.core.errors",
    "BadRequest": "arrayfs.core.errors",
    "Box": "arrayfs.core.datasets.values",
    "Changed": "arrayfs.core.errors",
    "Damaged": "arrayfs.core.errors",
    "DatasetReader": "arrayfs.core.records.python.reader",
    "DatasetWriter": "arrayfs.core.records.python.writer",
    "Denied": "arrayfs.core.errors",
    "Exists": "arrayfs.core.errors",
    "Future": "arrayfs.core.python.futures",
    "LazyArray": "arrayfs.core.python.array",
    "Link": "arrayfs.core.datasets.values",
    "Loader": "arrayfs.core.records.python.loader",
    "Media": "arrayfs.core.datasets.values",
    "NotFound": "arrayfs.core.errors",
    "Part": "arrayfs.core.checkpoints.saving.parts",
    "Polygon": "arrayfs.core.datasets.values",
    "ReadOnly": "arrayfs.core.errors",
    "StoreFailed": "arrayfs.core.errors",
    "TimedOut": "arrayfs.core.errors",
    "TooLarge": "arrayfs.core.errors",
    "Transaction": "arrayfs.core.python.transactions",
    "Uncertain": "arrayfs.core.errors",
    "Verb": "arrayfs.core.content",
    "VersionedDataset": "arrayfs.core.datasets.python",
    "computed": "arrayfs.core.python.opening",
    "create": "arrayfs.core.python.opening",
    "load_checkpoint": "arrayfs.core.checkpoints.saving.api",
    "map_chunks": "arrayfs.core.arrays.computed",
    "open": "arrayfs.core.python.opening",
    "save_checkpoint": "arrayfs.core.checkpoints.saving.api",
    "save_tensors": "arrayfs.core.checkpoints.saving.api",
    "transaction": "arrayfs.core.python.transactions",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'arrayfs' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
