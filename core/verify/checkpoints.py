"""Verifying a checkpoint: a digest of each tensor, and the checksums that ranged reads skip."""

from collections import deque
from contextlib import aclosing
from functools import partial

from arrayfs.core.base.limits import MiB
from arrayfs.core.base.tasks import for_each
from arrayfs.core.io.file import read_through
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest
from arrayfs.core.model.tensor import Checksum, Flaw, Tensor
from arrayfs.core.runtime.gate import Gate
from arrayfs.core.verify.arrays import hash_array
from arrayfs.core.verify.audit import Audit, Verifier, combine

_CONCURRENT_TENSORS = 32
_CONCURRENT_BYTES = 64 * MiB  # A larger tensor keeps the store busy alone.


class _Run:
    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, audit: Audit, name: str) -> None:
        self._engine = checkpoint.engine
        self._audit = audit
        self._prefix = name and name + "/"
        self._gate = Gate(_CONCURRENT_BYTES)
        tensors = sorted(manifest.tensors, key=lambda tensor: tensor.name)
        self._tensors = [tensor for tensor in tensors if tensor.flaw in (None, Flaw.PACKED)]
        self._unread = [tensor for tensor in tensors if tensor.flaw not in (None, Flaw.PACKED)]
        self._unreported = deque(tensor.name for tensor in self._tensors)
        self._digests: dict[str, str | None] = {}
        every = [*manifest.checksums, *(each for t in tensors for each in t.checksums)]
        with_tensors = {each.subject for each in every if each.of_data}
        # Tensors may share their storage, and so its checksum.
        self._separate = {each.subject: each for each in every if each.subject not in with_tensors}

    async def run(self) -> str:
        audit = self._audit
        audit.expect(sum(tensor.size for tensor in self._tensors))
        audit.expect(sum(checksum.size for checksum in self._separate.values()))
        await for_each(self._hash, self._tensors, _CONCURRENT_TENSORS)
        await for_each(self._check, list(self._separate.values()), _CONCURRENT_TENSORS)
        for tensor in self._unread:
            if tensor.flaw in (Flaw.DAMAGED, Flaw.ABSENT):
                audit.damaged(tensor.reason)
            else:
                audit.skip(self._prefix + tensor.name, tensor.reason)
        return combine({name: digest for name, digest in self._digests.items() if digest})

    async def _hash(self, tensor: Tensor) -> None:
        digest = None
        async with self._gate.hold(tensor.size):
            with self._audit.part():
                digest = await hash_array(await tensor.open(), self._audit)
        if digest:
            self._audit.checksums += sum(each.of_data for each in tensor.checksums)
        self._digests[tensor.name] = digest
        # Digests are reported in the order of the names, whichever tensor is finished first.
        while self._unreported and self._unreported[0] in self._digests:
            name = self._unreported.popleft()
            if known := self._digests[name]:
                self._audit.hashed(self._prefix + name, known)

    async def _check(self, checksum: Checksum) -> None:
        running = 0
        async with self._gate.hold(checksum.size):
            with self._audit.part():
                async with aclosing(read_through(await checksum.open())) as blocks:
                    async for data in blocks:
                        update = partial(checksum.algorithm.update, data, running)
                        running = await self._engine.compute(update, len(data) // 8)
                        self._audit.advance(len(data))
                checksum.algorithm.check(checksum.subject, running, checksum.expected)
                self._audit.checksums += 1


async def verify_checkpoint(checkpoint: Checkpoint, audit: Audit, name: str) -> str:
    return await _Run(checkpoint, await checkpoint.manifest(), audit, name).run()


CHECKPOINT_VERIFIER = Verifier(Checkpoint, verify_checkpoint)
