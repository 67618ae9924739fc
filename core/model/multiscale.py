"""A volume that is stored at several resolutions, and the `scale=` view that picks one."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.array import Array, Axis, View
from arrayfs.core.model.content import Item, Member, Verb
from arrayfs.core.model.group import Group

_LEVEL_NUMBER = re.compile(r"-?[0-9]{1,9}")


@dataclass(frozen=True)
class Pyramid:
    """Levels are opened only when they are asked for, so a damaged one hides no other."""

    keys: Sequence[str]
    open: Callable[[int], Awaitable[tuple[Array, Sequence[Axis]]]]
    """A level, and its axes with the labels and units that the pyramid gives them."""

    async def level(self, number: int) -> "Level":
        return Level(self, *await self.open(number))


class Level(View):
    is_transparent = True

    def __init__(self, pyramid: Pyramid, base: Array, axes: Sequence[Axis]) -> None:
        super().__init__(base, axes, base.dtype)
        self.pyramid = pyramid

    async def describe(self) -> dict[str, Any]:
        own = await super().describe() | {"scales": list(self.pyramid.keys)}
        stored = await self.base.describe()
        return stored | own | {"chunks": stored["chunks"]}


class MultiscaleGroup(Level):
    """A group that shows as its finest level, and keeps its members."""

    def __init__(self, group: Group, finest: Level) -> None:
        super().__init__(finest.pyramid, finest.base, finest.axes)
        self.name = group.name
        self.attributes = {**finest.attributes, **group.attributes}
        self._group = group

    async def member(self, name: str) -> "Item | None":
        member = await self._group.member(name)
        if isinstance(member, Array) and name in self.pyramid.keys:
            return await self.pyramid.level(self.pyramid.keys.index(name))
        return member

    def members(self) -> AsyncGenerator[Member]:
        return self._group.members()


async def _scale(array: Array, argument: str) -> Array:
    if not isinstance(array, Level):
        if isinstance(array, View):
            raise BadRequest("it must come before any other view")
        if argument != "0":
            raise BadRequest("this array is stored at one level only, 0; try downsample=")
        return array
    keys = array.pyramid.keys
    if _LEVEL_NUMBER.fullmatch(argument) and -len(keys) <= int(argument) < len(keys):
        return await array.pyramid.level(int(argument) % len(keys))
    for key in argument, unquote(argument):
        if key in keys:
            return await array.pyramid.level(keys.index(key))
    raise BadRequest(f"its levels are 0 to {len(keys) - 1}, with the keys {brief(list(keys), 400)}")


SCALE = Verb("scale", Array, "scale=LEVEL or scale=KEY", _scale)
