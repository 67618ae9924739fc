"""The viewer's share of the memory budget."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from arrayfs.core.runtime.engine import Engine
from arrayfs.core.runtime.gate import Gate


class ReplyMemory:
    """Room for what a reply is made from. A request passes this gate before any of the engine's."""

    def __init__(self, engine: Engine) -> None:
        self._cache = engine.cache
        self._gate = Gate(engine.budget // 2)

    @asynccontextmanager
    async def reserve(self, size: int, at_most_more: int = 0) -> AsyncIterator[None]:
        """Wait for room for both amounts, but evict only for `size`. Never nest two of these."""
        async with self._gate.hold(size + at_most_more):
            with self._cache.charge(size):
                yield
