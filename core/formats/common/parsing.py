"""A bound on the checkpoint headers that are being read and parsed at once."""

import enum
import weakref
from contextlib import AbstractAsyncContextManager

from arrayfs.core.runtime.engine import Engine
from arrayfs.core.runtime.gate import Gate


class Stage(enum.Enum):
    """Each leads to the next, and has a gate of its own, so that waiting cannot form a cycle."""

    SHARD_INDEX = enum.auto()
    HEADER = enum.auto()
    ARCHIVE_MEMBER = enum.auto()


_gates: weakref.WeakKeyDictionary[Engine, dict[Stage, Gate]] = weakref.WeakKeyDictionary()


def reserve_header(
    engine: Engine, size: int, stage: Stage = Stage.HEADER
) -> AbstractAsyncContextManager[None]:
    """Room for a header that takes `size` bytes to parse, from before it is read.

    Otherwise every header would be fetched, and then wait in memory for its turn to be parsed.
    These gates come before the engine's.
    """
    if engine not in _gates:
        _gates[engine] = {each: Gate(engine.budget // 2) for each in Stage}
    return _gates[engine][stage].hold(size)
