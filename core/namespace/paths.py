"""The grammar of paths, apart from any file system.

Behind an `@`, a name is an encoding, or else a `verb=arguments` view, or else an escaped member.
"""

from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

from arrayfs.core.base import limits, names
from arrayfs.core.base.errors import BadRequest, NotFound, TooLarge, brief
from arrayfs.core.model.content import Content, Item
from arrayfs.core.namespace import plugins, registry


class Found(NamedTuple):
    item: Item
    views: int
    """How many views led to it."""


async def lookup(content: Content, name: str, views: int = 0) -> Found:
    """What `name` means in the folder of `content`, which so many `views` led to."""
    if encoding := registry.encodings_for(content).get(name):
        return Found(await encoding.encode(content), views)
    if "=" in name:
        return Found(await _view(content, name, views), views + 1)
    if member := await _member(content, name):
        return Found(member, views)
    raise NotFound(f"{content.name}: nothing called {brief(name)} in this {_kind(content)}")


async def follow(content: Content, path: Sequence[str]) -> Item:
    found = Found(content, 0)
    for name in path:
        if not isinstance(found.item, Content):
            raise NotFound(f"{content.name}: what comes before {brief(name)} is a file")
        found = await lookup(found.item, name, found.views)
    return found.item


async def _view(content: Content, name: str, views: int) -> Content:
    word, _, arguments = name.partition("=")
    verb = registry.find_verb(content, word)
    if verb is None:
        verbs = registry.verbs_for(content)
        if word in plugins.broken:
            raise NotFound(f"{content.name}: there is no view {word}: {plugins.broken[word]}")
        known = f"; its views are {', '.join(verbs)}" if verbs else ""
        raise NotFound(f"{content.name}: this {_kind(content)} has no view {word}{known}")
    if views >= limits.VIEW_DEPTH:
        raise TooLarge(f"{content.name}: more views in a row than the limit of {limits.VIEW_DEPTH}")
    try:
        return await verb.apply(content, arguments)
    except BadRequest as error:
        raise BadRequest(
            f"{content.name}: bad view {name}: {error} (it is written {verb.usage})"
        ) from error


async def _member(content: Content, component: str) -> "Item | None":
    if (name := names.unescape(component)) is not None:
        return await content.member(name)
    reserved = registry.own_names(content)
    async with aclosing(content.members()) as members:
        async for member in members:
            if names.escape(member.name, reserved) == component:
                return await content.member(member.name)
    return None


def _kind(content: Content) -> str:
    return content.kind or "folder"
