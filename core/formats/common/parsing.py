"""A bound on the checkpoint headers that are being read and parsed at once."""

import weakref
from contextlib import AbstractAsyncContextManager

from arrayfs.core.runtime.engine import Engine
from arrayfs.core.runtime.gate import Gate

_gates: weakref.WeakKeyDictionary[Engine, tuple[Gate, Gate]] = weakref.WeakKeyDictionary()


def reserve_header(engine: Engine, size: int, stage: int = 0) -> AbstractAsyncContextManager[None]:
    """Room for a header that takes `size` bytes to parse, from before it is read.

    Otherwise every header would be fetched, and then wait in memory for its turn to be parsed.
    A header that is found through another one is `stage` 1. The stages come in order, and before
    the engine's gates, so a holder must not open another checkpoint.
    """
    if engine not in _gates:
        _gates[engine] = Gate(engine.budget // 2), Gate(engine.budget // 2)
    return _gates[engine][stage].hold(size)
