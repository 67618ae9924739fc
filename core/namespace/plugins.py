"""Verbs and formats from installed packages. A path can only choose among them, never name code.

They are loaded at first need, so that no package slows the start of a mount or can stop it.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

from arrayfs.core.formats.descriptor import Format
from arrayfs.core.model.array import Array, Bound, View
from arrayfs.core.model.content import Content, Verb
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.context import ReadContext

if TYPE_CHECKING:
    from arrayfs.core.writing.writer import ArrayWriter

log = logging.getLogger(__name__)
T = TypeVar("T", Verb[Any], Format)

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
broken: dict[tuple[str, str], str] = {}
"""Why something was left out, by its kind ("view", "format" or "writer") and its name."""


@functools.cache
def installed_verbs() -> list[Verb[Any]]:
    verbs = _load("arrayfs.verbs", Verb, "view")
    return [dataclasses.replace(verb, apply=partial(_apply, verb)) for verb in verbs]


@functools.cache
def installed_formats() -> list[Format]:
    return _load("arrayfs.formats", Format, "format")


def _load(group: str, kind: type[T], noun: str) -> list[T]:
    from importlib.metadata import entry_points

    found: list[T] = []
    for entry in sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value)):
        try:
            plugin = entry.load()
            applies_to = getattr(plugin, "applies_to", Content)
            if not (isinstance(plugin, kind) and issubclass(applies_to, Content)):
                raise TypeError(f"it is no arrayfs.{kind.__name__}")
            if plugin.name != entry.name or not _NAME.fullmatch(plugin.name):
                raise ValueError("it must have the same plain name as its entry point")
            found.append(plugin)
        except (Exception, SystemExit) as error:
            _leave_out(noun, entry.name, entry.value, error)
    return found


def load_writer(format: Format, name: str) -> "ArrayWriter | None":
    """None if it is broken. Every create and copy consults all writers, so it must not raise."""
    from arrayfs.core.writing.writer import ArrayWriter

    try:
        writer = format.writers[name]()
        if not (isinstance(writer, ArrayWriter) and writer.name == name):
            raise TypeError(f"it is no ArrayWriter with the name {name}")
        if not (writer.marker and writer.shape_key):
            raise ValueError("it must have a marker and a shape_key")
    except (Exception, SystemExit) as error:
        _leave_out("writer", name, format.name, error)
        return None
    return writer


def _leave_out(noun: str, name: str, plugin: str, error: BaseException) -> None:
    cause = broken[noun, name] = f"its plugin {plugin} cannot be loaded: {error!r}"
    log.warning("the %s %s is left out: %s", noun, name, cause)


async def _apply(verb: Verb[Any], content: Content, arguments: str) -> Content:
    view = await verb.apply(content, arguments)
    if isinstance(content, Array) and isinstance(view, Array) and view.drops_context:
        return _Rebuilt(
            view, lambda context: verb.apply(Bound(content, lambda _: context), arguments)
        )
    return view


class _Rebuilt(View):
    """A plugin's own `read` has no context to pass on, yet the chunks below must be read with it.

    So its view is built again for each read, on a base that is bound to that read's context.
    """

    def __init__(self, view: Array, build: Callable[[ReadContext], Awaitable[Any]]) -> None:
        super().__init__(view, view.axes, view.dtype)
        self._build = build

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        await (await self._build(context)).read_with(region, out, context)

    async def describe(self) -> dict[str, Any]:
        return await self.base.describe()
