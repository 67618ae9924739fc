"""`Loader`: endless batches, in an order that is a pure function of the seed and the step."""

import operator
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import cloudpickle
from numpy.typing import NDArray

from arrayfs.core.api import blocking
from arrayfs.core.api.closing import Closing
from arrayfs.core.api.records.turns import Turns
from arrayfs.core.api.records.worker import Batch, BatchMaker, Job, Source, Worker
from arrayfs.core.base.limits import MiB
from arrayfs.core.model.records.order import Shuffle

_LEAST_WORKER_MEMORY = 64 * MiB
_MOST_PREFETCH = 32  # Hundreds of unread results fill the socket, and both of its ends then wait.


class Loader(Closing):
    """An endless iterator of batches: dicts of stacked arrays, and of lists for other values.

    `source` has a length, and gives a dict for an index. Step `s` takes the record at `s % n` of
    `numpy.random.default_rng([seed, s // n]).permutation(n)`, and passes it through each of `fns`
    as `fn(record, seed=[seed, s])`. The shards take turns at `batch` steps each.

    `workers` is a number of processes; with 0, batches are made in the caller. Each keeps
    `prefetch` batches ready. Neither changes what is delivered.
    """

    def __init__(
        self,
        source: Source,
        batch: int,
        *,
        fns: Sequence[Callable[..., Mapping[str, Any]]] = (),
        shuffle: bool = True,
        seed: int = 0,
        shard_id: int = 0,
        num_shards: int = 1,
        workers: int = 4,
        prefetch: int = 2,
    ) -> None:
        self._batch_maker = BatchMaker(source, tuple(fns))
        self._length = len(source)
        if not self._length:
            raise ValueError("the source has no records")
        self._batch = _at_least(1, batch, "batch")
        self._shuffle = shuffle
        self._seed = _at_least(0, seed, "seed")
        self._shard = _at_least(0, shard_id, "shard_id")
        self._shards = _at_least(self._shard + 1, num_shards, "num_shards")
        self._worker_count = _at_least(0, workers, "workers")
        self._prefetch = min(_at_least(1, prefetch, "prefetch"), _MOST_PREFETCH)
        self._step = 0
        self._turns = Turns()
        self._permutation: tuple[Shuffle, NDArray[Any]] | None = None
        self._pool: _Pool | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if (turn := self._turns.next()) is None:
            self._turns.check_unused("read directly")
        (number, copies), stride = turn or (0, 1), self._batch * self._shards
        step = self._step + number * stride
        try:
            if self._worker_count:
                batch = self._from_workers(step, copies * stride)
            else:
                batch = self._batch_maker.make(self._job(step))
        except BaseException as error:
            self.close()  # The step is not counted, so asking again tries it again.
            if isinstance(error, StopIteration):
                raise RuntimeError("the source or a function raised StopIteration") from error
            raise
        if turn:
            self._turns.count_one()
        else:
            self._step += stride
        return batch

    def save(self) -> dict[str, int]:
        """Counts delivered batches only, and is the same on every shard."""
        self._turns.check_unused("saved")
        return {"step": self._step, "seed": self._seed, "length": self._length}

    def load(self, state: Mapping[str, int]) -> None:
        """Go on from what `save` gave, at any time, and with any batch size or number of shards."""
        if (length := state.get("length", self._length)) != self._length:
            raise ValueError(
                f"the state is of a dataset of {length} records, but this one has {self._length}, "
                "so going on would repeat some records and skip others"
            )
        step, seed = state["step"], state.get("seed", self._seed)
        self._step, self._seed = _at_least(0, step, "step"), _at_least(0, seed, "seed")
        self._turns = Turns()
        if self._pool:
            self._pool.stale = len(self._pool.pending)

    def close(self) -> None:
        """Ends the workers. Asking for another batch starts new ones."""
        if self._pool:
            self._pool.close()
            self._pool = None

    def __getstate__(self) -> dict[str, Any]:
        batch_maker = cloudpickle.dumps(self._batch_maker)
        return self.__dict__ | {"_pool": None, "_permutation": None, "_batch_maker": batch_maker}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_batch_maker": pickle.loads(state["_batch_maker"])}

    def _from_workers(self, step: int, stride: int) -> Batch:
        if self._pool is None or self._pool.owner != os.getpid():
            self._pool = _Pool(self._batch_maker, self._worker_count)
        pool = self._pool
        while (ahead := len(pool.pending) - pool.stale) <= self._prefetch * self._worker_count:
            pool.submit(self._job(step + ahead * stride))
        return pool.take()

    def _job(self, step: int) -> Job:
        first = step + self._shard * self._batch
        indices: list[int] = []
        while missing := self._batch - len(indices):
            epoch, start = divmod(first + len(indices), self._length)
            part = slice(start, start + missing)
            indices += (
                self._epoch(epoch)[part].tolist() if self._shuffle else range(self._length)[part]
            )
        return Job(self._seed, first, indices)

    def _epoch(self, epoch: int) -> NDArray[Any]:
        shuffle = Shuffle(self._length, self._seed, epoch)
        if self._permutation is None or self._permutation[0] != shuffle:
            self._permutation = shuffle, shuffle.permutation()
        return self._permutation[1]


def _at_least(least: int, value: int, name: str) -> int:
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number


class _Pool:
    def __init__(self, batch_maker: BatchMaker, count: int) -> None:
        self.owner = os.getpid()
        self.pending: deque[Worker] = deque()
        self.stale = 0
        """How many of the first pending results are no longer wanted."""
        self._workers: deque[Worker] = deque()
        self.close = weakref.finalize(self, _close_all, self._workers)
        pickled = cloudpickle.dumps(batch_maker)
        memory = max(_LEAST_WORKER_MEMORY, blocking.memory_budget() // count)
        self._workers.extend(Worker({blocking.MEMORY_VARIABLE: str(memory)}) for _ in range(count))
        for worker in self._workers:
            worker.send(pickled)

    def submit(self, job: Job) -> None:
        self._workers.rotate(-1)
        self._workers[-1].send(pickle.dumps(job))
        self.pending.append(self._workers[-1])

    def take(self) -> Batch:
        while self.stale:
            self.pending.popleft().discard()
            self.stale -= 1
        return self.pending.popleft().receive()


def _close_all(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.close()
