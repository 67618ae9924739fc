"""Rows from the user's own Python function. Only a name that the user gave may be run."""

import dataclasses
import importlib
import os
import re
import sys
import traceback
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from arrayfs.core.api.datasets.sources.source import ReadState, RowSource
from arrayfs.core.api.datasets.sources.tables import keyed
from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.datasets.values import KeyedRow

_HANDLER = re.compile(r"(?:(.*/)?([^/:]+)\.py|((?!\d)\w+(?:\.\w+)*)):((?!\d)\w+(?:\.\w+)*)")


def is_handler(text: str) -> bool:
    """Whether it has the form `package.module:function` or `path/file.py:function`."""
    return "://" not in text and bool(_HANDLER.fullmatch(text))


def open_handler(handler: str, folder: str, state: ReadState) -> RowSource:
    """The module is looked for in `folder` first."""
    state.options.allow_only("a function", "key")
    found = _HANDLER.fullmatch(handler)
    assert found
    name = found[2] or found[3]
    folder = os.path.abspath(os.path.join(folder, found[1] or ""))
    sys.path.insert(0, folder)
    state.start_file(handler, "row")
    with _user_errors(state):
        try:
            target: Any = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            target = None
    if target is None:
        raise BadRequest(f"{handler}: no such file, and no module {name} in {folder} or installed")
    origin = getattr(target, "__file__", None) or name
    for attribute in found[4].split("."):
        if (target := getattr(target, attribute, None)) is None:
            raise BadRequest(f"{handler}: {origin} has nothing called {attribute}")
    with _user_errors(state):
        items = target() if callable(target) else target
        total = len(items) if isinstance(items, Sized) else None
    if isinstance(items, Mapping):
        items = items.items()
    elif total is not None and not isinstance(items, Iterable):  # PyTorch's datasets only index.
        items = map(items.__getitem__, range(total))
    if not isinstance(items, Iterable):
        raise BadRequest(f"{handler}: it must yield or return rows, but gave {brief(items)}")
    return RowSource(keyed(_rows(items, state), state), total, state)


def _rows(items: Iterable[Any], state: ReadState) -> Generator[KeyedRow]:
    with _user_errors(state):
        iterator = iter(items)
    while True:
        state.position += 1
        with _user_errors(state):
            item = next(iterator, _rows)
        if item is _rows:
            return
        key, row = item if isinstance(item, tuple | list) and len(item) == 2 else (None, item)
        if dataclasses.is_dataclass(row):
            row = {each.name: getattr(row, each.name) for each in dataclasses.fields(row)}
        if not isinstance(row, Mapping):
            raise BadRequest(f"{state.place}: a row is a dict or (key, dict), not {brief(item)}")
        yield key, dict(row)  # The function may fill the same dict again.


@contextmanager
def _user_errors(state: ReadState) -> Iterator[None]:
    """Says where the user's code failed. Its `sys.exit(0)` must not pass for a finished build."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if each.filename.startswith(sys.path[0] + "/")]
        theirs = [each for each in theirs if "/site-packages/" not in each.filename] or frames
        where = f" at {theirs[-1].filename}, line {theirs[-1].lineno}"
        where = "" if isinstance(error, SyntaxError) else where
        raise BadRequest(f"{state.place}: {type(error).__name__}{where}: {error}") from error
