"""Mount a bucket and read the arrays inside it, and lazy views of them, as plain files."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arrayfs.core.errors import ArrayfsError as ArrayfsError

__version__ = "0.1.0"

# Each is imported at first use, so that the command starts without NumPy.
_MODULES = {
    "ArrayfsError": "arrayfs.core.errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'arrayfs' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
