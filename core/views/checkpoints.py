"""`select=`, `omit=` and `cast=` of a whole checkpoint."""

import dataclasses
from functools import partial
from urllib.parse import unquote

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.array import Array
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.content import Verb
from arrayfs.core.model.manifest import TensorTable
from arrayfs.core.model.tensor import Tensor, is_floating
from arrayfs.core.numeric.dtypes import DType, kind_of
from arrayfs.core.views.arguments import split_arguments
from arrayfs.core.views.cast import cast, parse_dtype


async def _filter(keep: bool, checkpoint: Checkpoint, arguments: str) -> Checkpoint:
    prefixes = tuple(unquote(item) for item in split_arguments(arguments))
    if not all(prefixes):
        raise BadRequest("a prefix is empty")

    def matching(tensors: TensorTable) -> TensorTable:
        for prefix in prefixes:
            if next(tensors.starting_with(prefix), None) is None:
                raise BadRequest(f"no tensor's name starts with {brief(prefix)}")
        names = enumerate(tensors.names())
        return tensors.take(row for row, name in names if name.startswith(prefixes) == keep)

    return await checkpoint.with_tensors(matching)


async def _cast_floats(checkpoint: Checkpoint, arguments: str) -> Checkpoint:
    dtype = parse_dtype(arguments.strip())
    if kind_of(dtype) not in "biufc":
        raise BadRequest(f"{dtype} is no type of number")
    name = dtype.name

    def converted(tensor: Tensor) -> Tensor:
        if tensor.flaw or not is_floating(tensor.dtype) or tensor.dtype == name:
            return tensor
        checksums = [dataclasses.replace(each, of_data=False) for each in tensor.checksums]
        opener = partial(_open_cast, tensor, dtype)
        return dataclasses.replace(
            tensor, dtype=name, open=opener, checksums=checksums, verbatim=None
        )

    return await checkpoint.with_tensors(lambda tensors: tensors.map(converted))


async def _open_cast(tensor: Tensor, dtype: DType) -> Array:
    return cast(await tensor.open(), dtype)


SELECT_TENSORS = Verb("select", Checkpoint, "select=PREFIX,PREFIX", partial(_filter, True))
OMIT_TENSORS = Verb("omit", Checkpoint, "omit=PREFIX,PREFIX", partial(_filter, False))
CAST_TENSORS = Verb("cast", Checkpoint, "cast=bfloat16", _cast_floats)
