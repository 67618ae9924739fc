"""How the copies of a loader in PyTorch's workers share its batches.

PyTorch asks its workers in turn, and makes new copies of the original for each pass. So the count
of each worker's batches is kept in shared memory, where its successor finds it.
"""

import multiprocessing
import os
import sys
from multiprocessing.context import get_spawning_popen
from typing import Any

_MOST_WORKERS = 1024
_ADVICE = "give the DataLoader num_workers=0, and the Loader workers=N"


class Turns:
    def __init__(self) -> None:
        self._maker = os.getpid()
        self._counts = multiprocessing.RawArray("q", _MOST_WORKERS + 1)
        """For each worker, the batches that it has made. The last is the number of workers."""

    def __getstate__(self) -> dict[str, Any]:
        """Shared memory can only be sent to a process that is being started."""
        if get_spawning_popen():
            return vars(self)
        self.check_unused("pickled")
        return {"_maker": self._maker}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_counts" in state else vars(Turns()) | state)

    def next(self) -> tuple[int, int] | None:
        """The number of this copy's next batch and how many copies there are; None for no copy."""
        if (worker := self._worker()) is None:
            return None
        if self._counts[-1] not in (0, worker.num_workers):
            raise RuntimeError(f"num_workers has changed, so batches would repeat; {_ADVICE}")
        self._counts[-1] = worker.num_workers
        return self._counts[worker.id] * worker.num_workers + worker.id, worker.num_workers

    def count_one(self) -> None:
        self._counts[self._worker().id] += 1

    def check_unused(self, action: str) -> None:
        if self._counts[-1]:
            raise RuntimeError(
                f"this loader cannot be {action}, since it cannot know which of the batches that "
                f"a DataLoader's workers took from it were used; {_ADVICE}"
            )

    def _worker(self) -> Any:
        torch = sys.modules.get("torch.utils.data")
        return torch.get_worker_info() if torch and os.getpid() != self._maker else None
