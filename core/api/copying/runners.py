"""Running a copy's blocks: in this process, or on the workers of a Dask cluster."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from arrayfs.core.api import blocking
from arrayfs.core.api.copying.passes import Block, Pass
from arrayfs.core.api.extras import extra
from arrayfs.core.base.errors import ArrayfsError, BadRequest, StoreFailed, brief
from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each

_BLOCK_BYTES = 16 * MiB
_CONCURRENT_BLOCKS = 16
_CONNECT_SECONDS = 10
_CLUSTER_BLOCK_BYTES = 64 * MiB  # Larger, since a worker's thread copies one block at a time.
_BLOCKS_A_THREAD = 4
_LEAST_WAITING = 64


@dataclass(frozen=True)
class InProcess:
    runtime: blocking.Runtime

    def block_bytes(self, total: int) -> int:
        """The least size of a block that keeps the runner busy."""
        return min(_BLOCK_BYTES, self.runtime.engine.budget // 16)

    async def run(self, step: Pass, blocks: Iterable[Block], done: Callable[[Block], None]) -> None:
        async def copy(block: Block) -> None:
            await step.copy(self.runtime, block)
            done(block)

        await for_each(copy, blocks, _CONCURRENT_BLOCKS)


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self.threads = sum(client.nthreads().values())

    def block_bytes(self, total: int) -> int:
        return min(_CLUSTER_BLOCK_BYTES, total // (_BLOCKS_A_THREAD * max(1, self.threads)))

    async def run(self, step: Pass, blocks: Iterable[Block], done: Callable[[Block], None]) -> None:
        work = partial(self._run, step, iter(blocks), done)
        await trio.to_thread.run_sync(work, abandon_on_cancel=True)

    def _run(self, step: Pass, blocks: Iterator[Block], done: Callable[[Block], None]) -> None:
        """Only a window of the blocks is with the scheduler, since there may be millions."""
        running, waiting = extra("distributed", "dask").as_completed(loop=self._client.loop), {}

        def submit(count: int) -> None:
            for block in itertools.islice(blocks, count):
                key = f"arrayfs-copy-{uuid.uuid4().hex}"
                waiting[key] = block
                running.add(self._client.submit(_copy_block, step, _Opaque(block), key=key))

        submit(max(_LEAST_WAITING, _BLOCKS_A_THREAD * self.threads))
        for future in running:
            try:
                future.result()
            except ArrayfsError:
                raise
            except Exception as error:
                raise StoreFailed(f"the Dask cluster failed: {brief(error, 500)}") from error
            done(waiting.pop(future.key))
            submit(1)


class _Opaque:
    """Keeps Dask from looking for tasks inside a tuple."""

    def __init__(self, block: Block) -> None:
        self.block = block


def _copy_block(step: Pass, wrapped: _Opaque) -> None:
    runtime = blocking.runtime()
    runtime.run(partial(step.copy, runtime, wrapped.block))


@contextmanager
def cluster_at(address: str) -> Iterator[Cluster]:
    distributed = extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BadRequest(f"no Dask scheduler answers at {brief(address)}: {error}") from error
    with client:
        yield Cluster(client)
