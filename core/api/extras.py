"""Libraries that are installed only on request."""

import importlib
from typing import Any

from arrayfs.core.base.errors import BadRequest


class MissingExtra(BadRequest, ImportError):
    pass


def extra(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs {module}, which pip install 'arrayfs[{name}]' brings ({error})"
        ) from error
