"""A checkpoint as one flat file: a header, then every tensor's `data.raw`.

The tensors form one paged file, so reading ahead does not stop at the end of each.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from arrayfs.core.base import limits
from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge, brief, naming
from arrayfs.core.base.tasks import for_each
from arrayfs.core.encodings.raw import ArrayFile
from arrayfs.core.formats.common.flat import Slot, frame_header
from arrayfs.core.io.file import BytesFile, File, JoinedFile
from arrayfs.core.io.paged import PagedFile, Plan
from arrayfs.core.io.source import NEARBY, ONCE
from arrayfs.core.io.streams import Stream
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import TENSOR_BYTES, Manifest
from arrayfs.core.model.tensor import Flaw, Tensor, is_floating, item_bits
from arrayfs.core.runtime.buffers import Bytes, allocate
from arrayfs.core.runtime.context import ReadContext

_PIECE_BYTES = 4 * limits.MiB
_CONCURRENT_TENSORS = 64
_SHARED_PAGE_BYTES = 64 * limits.KiB  # Smaller parts are fetched with their neighbours.
_OPEN_TENSORS = 1024


class Container(NamedTuple):
    name: str
    holds: Callable[[str, bool], bool]
    write_header: Callable[[Mapping[str, str], Sequence[Slot]], bytes]


class _TensorsFile(PagedFile):
    derived = True

    def __init__(self, checkpoint: Checkpoint, tensors: Sequence[Tensor]) -> None:
        self._tensors: list[Tensor] = []
        self._starts = [0]
        following = None
        for tensor in tensors:
            if not (size := tensor.size):
                continue
            # Tensors that also lie end to end in the source are copied as one, under the first.
            if tensor.verbatim and tensor.verbatim == following:
                self._starts[-1] += size
            else:
                self._tensors.append(tensor)
                self._starts.append(self._starts[-1] + size)
            following = tensor.verbatim and (tensor.verbatim[0], tensor.verbatim[1] + size)
        super().__init__(checkpoint.engine, checkpoint.name, self._starts[-1])
        self._files: dict[int, ArrayFile] = {}

    def plan(self, wanted: range, free: range, stream: Stream, share: int) -> Plan:
        start = wanted.start
        if not stream.is_sequential:
            return Plan(range(start, min(wanted.stop, free.stop)))
        length = max(128 * limits.KiB, min(_PIECE_BYTES, stream.window // 2, share // 8))
        stop = min(start + length, free.stop)
        # End where a slab does, so that no chunk is decoded for two pieces.
        index = bisect.bisect_left(self._starts, stop) - 1
        tensor = self._tensors[index]
        slab = tensor.slab * item_bits(tensor.dtype) // 8
        boundary = stop - (stop - self._starts[index]) % slab
        if stop == self._starts[index + 1]:
            return Plan(range(start, stop))
        if boundary > start:
            return Plan(range(start, boundary))
        stop = min(boundary + slab, self._starts[index + 1], free.stop)
        if slab <= share // 2:
            return Plan(range(start, stop))
        return Plan(range(start, min(stop, start + max(length, share // 4))), alone=True)

    async def load(self, span: range, context: ReadContext) -> Bytes:
        first = bisect.bisect_right(self._starts, span.start) - 1
        touched = range(first, bisect.bisect_left(self._starts, span.stop))
        if len(touched) == 1:
            return await self._load_part(first, span, context)
        buffer = allocate(len(span)).data

        async def fill(index: int) -> None:
            data = await self._load_part(index, span, context)
            offset = max(0, self._starts[index] - span.start)
            buffer[offset : offset + len(data)] = data

        await for_each(fill, touched, _CONCURRENT_TENSORS)
        return buffer

    async def _load_part(self, index: int, span: range, context: ReadContext) -> Bytes:
        start, stop = self._starts[index : index + 2]
        part = range(max(span.start, start) - start, min(span.stop, stop) - start)
        if verbatim := self._tensors[index].verbatim:
            hint = ONCE if context.streaming and len(part) >= _SHARED_PAGE_BYTES else NEARBY
            return await verbatim[0].read_at(verbatim[1] + part.start, len(part), context, hint)
        file = self._files.get(index) or ArrayFile(await self._tensors[index].open())
        file = self._files.setdefault(index, file)  # Pieces that race must share what it caches.
        if len(self._files) > _OPEN_TENSORS:
            del self._files[next(iter(self._files))]
        file.check(part)
        return await file.load(part, context)


def _encode(container: Container, checkpoint: Checkpoint, manifest: Manifest) -> File:
    tensors = [tensor for tensor in manifest.tensors if tensor.has_numbers]
    for tensor in tensors:
        _check(container, checkpoint.name, tensor)
    header, tensors = lay_out(container, checkpoint.name, tensors, manifest.carried)
    parts = [BytesFile(checkpoint.name, header), _TensorsFile(checkpoint, tensors)]
    return JoinedFile(checkpoint.name, parts)


def lay_out(
    container: Container, subject: str, tensors: Sequence[Tensor], metadata: Mapping[str, str]
) -> tuple[bytes, list[Tensor]]:
    """The header of a file, and the tensors in the order in which they follow it."""
    # The widest types go first, so that every tensor is aligned in a mapping.
    tensors = sorted(tensors, key=lambda tensor: -item_bits(tensor.dtype))
    slots, offset = [], 0
    for tensor in tensors:
        slots.append(Slot(tensor.name, tensor.dtype, tensor.shape, offset, offset + tensor.size))
        offset = slots[-1].stop
    with naming(subject):
        if offset > limits.FILE_BYTES - limits.GiB:
            raise TooLarge("it is over the limit of 8 EiB for a file; take a part first")
        try:
            return frame_header(container.write_header(metadata, slots)), tensors
        except UnicodeEncodeError as error:
            raise BadRequest(f"{subject}: a name in it is not valid Unicode") from error


def _check(container: Container, subject: str, tensor: Tensor) -> None:
    """Weights are never dropped or changed without a word."""
    if tensor.flaw is Flaw.DAMAGED:
        raise Damaged(tensor.reason)
    if tensor.flaw is Flaw.UNSUPPORTED:
        raise BadRequest(f"{tensor.reason}; leave it out with omit= or select=")
    if not container.holds(tensor.dtype, tensor.flaw is Flaw.PACKED):
        castable = is_floating(tensor.dtype) and not tensor.flaw
        raise BadRequest(
            f"{subject}: {container.name} has no {tensor.dtype}, the type of tensor "
            f"{brief(tensor.name)}; {'use cast=float32, or ' * castable}leave it out with omit= "
            "or select="
        )


async def encode_checkpoint(container: Container, checkpoint: Checkpoint) -> File:
    manifest = await checkpoint.manifest()
    encode = partial(_encode, container, checkpoint, manifest)
    size = manifest.footprint + TENSOR_BYTES * len(manifest.tensors)
    return await checkpoint.engine.compute(encode, size)
