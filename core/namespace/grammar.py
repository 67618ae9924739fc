"""What one name means behind an `@`.

It is a `verb=arguments` view, or else an encoding, or else an escaped member.
"""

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
    if "=" in name:
        return Found(await _view(content, name, views), views + 1)
    for with_plugins in False, True:
        if encoding := registry.encodings_for(type(content), with_plugins).get(name):
            return Found(await encoding.encode(content), views)
    if member := await _member(content, name):
        return Found(member, views)
    raise NotFound(f"{content.name}: nothing called {brief(name)} in this {_kind(content)}")


async def _view(content: Content, name: str, views: int) -> Content:
    word, _, arguments = name.partition("=")
    if word not in (verbs := registry.verbs_for(type(content), False)):
        verbs = registry.verbs_for(type(content))
    if (verb := verbs.get(word)) is None:
        if cause := plugins.broken.get(("view", word)):
            raise NotFound(f"{content.name}: there is no view {word}: {cause}")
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
