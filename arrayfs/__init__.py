"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arrayfs.core.arrays.array import Array as Array
    from arrayfs.core.arrays.computed import map_chunks as map_chunks
    from arrayfs.core.content import Verb as Verb
    from arrayfs.core.errors import ArrayfsError as ArrayfsError
    from arrayfs.core.errors import BadRequest as BadRequest
    from arrayfs.core.lazy import computed as computed
    from arrayfs.core.records.python.loader import Loader as Loader
    from arrayfs.core.records.python.reader import DatasetReader as DatasetReader
    from arrayfs.core.records.python.writer import DatasetWriter as DatasetWriter

__version__ = "0.1.0"

# Each is imported at first use, so that the command starts without NumPy.
_MODULES = {
    "Array": "arrayfs.core.arrays.array",
    "ArrayfsError": "arrayfs.core.errors",
    "BadRequest": "arrayfs.core.errors",
    "DatasetReader": "arrayfs.core.records.python.reader",
    "DatasetWriter": "arrayfs.core.records.python.writer",
    "Loader": "arrayfs.core.records.python.loader",
    "Verb": "arrayfs.core.content",
    "computed": "arrayfs.core.lazy",
    "map_chunks": "arrayfs.core.arrays.computed",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'arrayfs' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
