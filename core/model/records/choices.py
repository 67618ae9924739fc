"""Stored records that can be read in several ways, of which the path must choose one."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, ClassVar

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.content import Content, Member
from arrayfs.core.model.records.records import Records

_OF_RECORDS = ("records", "columns", "stream", "data")


class Choice(Content):
    """Each option is a member too, so that it can be browsed and verified."""

    kind = "records"
    word: ClassVar[str]
    """The view that chooses. `info.json` lists the options under its plural."""
    problem: ClassVar[str]

    def __init__(
        self, name: str, format: str, options: Mapping[str, Callable[[], Awaitable[Records]]]
    ) -> None:
        self.name = name
        self.format = format
        self.options = options

    async def choose(self, option: str) -> Records:
        if option not in self.options:
            known = brief(list(self.options), 300)
            raise BadRequest(f"there is no {self.word} {brief(option)}; it has {known}")
        return await self.options[option]()

    def refusal(self) -> BadRequest:
        views = ", ".join(f"{self.word}={option}" for option in self.options)
        return BadRequest(f"{self.name}: {self.problem}; after its @, choose one of {views}")

    async def describe(self) -> dict[str, Any]:
        return {f"{self.word}s": list(self.options)}

    async def member(self, name: str) -> Content | None:
        if name in self.options:
            return await self.choose(name)
        if name.partition(".")[0] in _OF_RECORDS:
            raise self.refusal()
        return None

    async def members(self) -> AsyncGenerator[Member]:
        for option in self.options:
            yield Member(option)
