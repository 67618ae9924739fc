"""Making a checkpoint's index, and deciding which process writes each box. Nothing is stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from arrayfs.core.base.errors import BadRequest, Damaged, TooLarge, brief
from arrayfs.core.base.limits import MiB
from arrayfs.core.formats.partitioned.checkpoint import box_folder, dump_box, parse_box
from arrayfs.core.formats.partitioned.parts import LocalPart
from arrayfs.core.model.sliced import check_cover
from arrayfs.core.model.tensor import check_count, check_shape, item_bits
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Region

CHUNK_BYTES = 4 * MiB


class Assignment(NamedTuple):
    """One box for a process to write."""

    held: int
    """Its position in what the process offered."""
    folder: str
    chunks: Sequence[int]


@dataclass
class _Parameter:
    dtype: str
    shape: tuple[int, ...]
    first_rank: int
    holders: dict[Region, dict[int, int]] = field(default_factory=dict)
    """For each box, the ranks that hold it, with its position in their offers."""
    digests: dict[Region, tuple[str, int]] = field(default_factory=dict)
    """For each box, the digest of its values, and the first rank that offered it."""


def offer(held: Sequence[LocalPart]) -> list[Any]:
    """It hashes all the values, so call it in a thread."""
    return [[h.name, h.values.dtype.name, list(h.shape), dump_box(h.box), _digest(h)] for h in held]


def _digest(part: LocalPart) -> str:
    import xxhash

    return xxhash.xxh3_128_hexdigest(part.values.reshape(-1).view(np.uint8).data)


def make_plan(offers: Sequence[Sequence[Any]]) -> tuple[dict[str, Any], list[list[Assignment]]]:
    """The index, and the assignments of each rank. Of a box's holders, the least busy writes it."""
    assignments: list[list[Assignment]] = [[] for _ in offers]
    loads = [0] * len(offers)
    partitions: dict[tuple[tuple[int, ...], tuple[Region, ...]], int] = {}
    tensors = []
    for number, (name, parameter) in enumerate(_gather(offers).items()):
        shape, itemsize = parameter.shape, item_bits(parameter.dtype) // 8
        boxes = tuple(sorted(parameter.holders, key=dump_box))
        if (shape, boxes) not in partitions:
            _check_partition(name, shape, boxes)
        partition = partitions.setdefault((shape, boxes), len(partitions))
        chunks = _chunk_shape(boxes, len(shape), itemsize)
        facts = {"dtype": parameter.dtype, "shape": shape, "chunks": chunks}
        tensors.append({"name": name, **facts, "partition": partition})
        for at, box in enumerate(boxes):
            rank = min(parameter.holders[box], key=loads.__getitem__)
            loads[rank] += regions.count(box) * itemsize
            assignments[rank].append(
                Assignment(parameter.holders[box][rank], box_folder(number, at), chunks)
            )
    listed = [[dump_box(box) for box in boxes] for _, boxes in partitions]
    return {"tensors": tensors, "partitions": listed}, assignments


def _gather(offers: Sequence[Sequence[Any]]) -> dict[str, _Parameter]:
    parameters: dict[str, _Parameter] = {}
    for rank, offered in enumerate(offers):
        for position, (name, dtype, shape, bounds, digest) in enumerate(offered):
            known = parameters.setdefault(name, _Parameter(dtype, check_shape(name, shape), rank))
            if (known.dtype, known.shape) != (dtype, tuple(shape)):
                raise BadRequest(
                    f"tensor {brief(name)} is {known.dtype} {known.shape} for rank "
                    f"{known.first_rank}, but {dtype} {tuple(shape)} for rank {rank}"
                )
            if regions.count(box := parse_box(bounds, len(shape))):
                first, holder = known.digests.setdefault(box, (digest, rank))
                if digest != first:
                    raise BadRequest(
                        f"tensor {brief(name)} has different values at {bounds} for rank {holder} "
                        f"and rank {rank}; give each its own name or its own index"
                    )
                known.holders.setdefault(box, {})[rank] = position
    check_count(len(parameters))
    return parameters


def _check_partition(name: str, shape: Sequence[int], boxes: Sequence[Region]) -> None:
    try:
        check_cover(shape, boxes)
    except (Damaged, TooLarge) as error:
        raise BadRequest(f"tensor {brief(name)}: {error}") from error


def _chunk_shape(boxes: Sequence[Region], rank: int, itemsize: int) -> list[int]:
    """Halving the longest side suits a later partition along any axis, into 2, 4, 8... parts."""
    chunks = [max((len(box[axis]) for box in boxes), default=1) for axis in range(rank)]
    while math.prod(chunks) * itemsize > CHUNK_BYTES:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return chunks
