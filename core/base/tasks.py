"""Running several steps at once, and what every step knows about the read that it serves."""

import math
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import trio

T = TypeVar("T")
R = TypeVar("R")


class FileToken:
    """Stands for a file. The versions of its chunks are remembered for as long as this lives."""

    __slots__ = ("__weakref__", "has_stalled")

    def __init__(self) -> None:
        self.has_stalled = False
        """A reply for it has stalled, so it is worth reading further ahead."""


@dataclass(frozen=True, slots=True)
class Purpose:
    """Why a read happens. It travels in a context variable, so views need not pass it on."""

    streaming: bool = False
    """Bulk work for a sequential reader: it yields to other reads and keeps nothing decoded."""
    file: FileToken | None = None
    """The file being put together in several reads, which must not mix versions of a chunk."""
    started: float = 0
    """When streaming work began. The oldest is decoded first, as its reader needs it first."""
    scan: bool = False
    """Part of a scan, which should not leave what it has used up in the cache."""
    since: float = -math.inf
    """On trio's clock: what was cached of an object before then must be checked again."""


_purpose = ContextVar("purpose", default=Purpose())  # noqa: B039 - it is immutable


def current_purpose() -> Purpose:
    return _purpose.get()


@contextmanager
def for_purpose(purpose: Purpose) -> Iterator[None]:
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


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
