"""One load for any number of readers."""

from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import trio

from arrayfs.core.base import trace

T = TypeVar("T")


class Flight:
    """A load in progress. If its leader is cancelled it ends with no outcome."""

    def __init__(self) -> None:
        self.started = trio.current_time()
        self.ended = trio.Event()
        self.succeeded = False
        self.value: Any = None
        self.error: Exception | None = None

    def succeed(self, value: object) -> None:
        self.succeeded, self.value = True, value

    async def wait(self) -> bool:
        """Whether `value` is there. A failure of the load is raised here too."""
        with trace.step("wait", on="another's load"):
            await self.ended.wait()
        if self.error:
            raise self.error
        return self.succeeded


class Flights:
    """The first reader loads in its own task; if it is cancelled, a waiting reader takes over."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, Flight] = {}

    def get(self, key: Hashable, since: float = -float("inf")) -> Flight | None:
        """The load of `key` in progress, unless it began before `since` and so may be stale."""
        flight = self._flights.get(key)
        return flight if flight and flight.started >= since else None

    @contextmanager
    def lead(self, keys: Sequence[Hashable]) -> Iterator[list[Flight]]:
        """Announce that the caller loads `keys`. It calls `succeed` on each flight."""
        flights = [Flight() for _ in keys]
        self._flights.update(zip(keys, flights, strict=True))
        try:
            yield flights
        except Exception as error:
            for flight in flights:
                flight.error = error
            raise
        finally:
            for key, flight in zip(keys, flights, strict=True):
                if self._flights.get(key) is flight:
                    del self._flights[key]
                flight.ended.set()

    async def share(
        self, key: Hashable, load: Callable[[], Awaitable[T]], since: float = -float("inf")
    ) -> T:
        while flight := self.get(key, since):
            if await flight.wait():
                shared: T = flight.value
                return shared
        with self.lead([key]) as (flight,):
            value = await load()
            flight.succeed(value)
            return value
