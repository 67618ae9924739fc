"""Running several steps at once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

T = TypeVar("T")
R = TypeVar("R")


@asynccontextmanager
async def task_group() -> AsyncIterator[trio.Nursery]:
    """A nursery that raises its first failure bare, so that callers can catch it by type."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        first: BaseException | None = group.subgroup(KeyboardInterrupt) or group.subgroup(Exception)
        if first is None:
            raise
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


async def for_each(step: Callable[[T], Awaitable[object]], items: Iterable[T], limit: int) -> None:
    """Run `step` on every item, `limit` at a time, in order. A failure cancels the rest."""
    if isinstance(items, Sequence) and len(items) <= 1:
        for item in items:
            await step(item)
        return
    remaining = iter(items)

    async def work(first: T) -> None:
        await step(first)
        for item in remaining:
            await step(item)

    async with task_group() as nursery:
        for _, item in zip(range(limit), remaining, strict=False):
            nursery.start_soon(work, item)


async def gather(step: Callable[[T], Awaitable[R]], items: Sequence[T], limit: int = 64) -> list[R]:
    """The results of `step` on every item, in the items' order."""
    results: dict[int, R] = {}

    async def record(position: int) -> None:
        results[position] = await step(items[position])

    await for_each(record, range(len(items)), limit)
    return [results[position] for position in range(len(items))]
