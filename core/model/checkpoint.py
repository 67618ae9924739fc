"""A checkpoint as a folder: its tensors by name, where a `/` in a name nests."""

import dataclasses
import functools
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.content import Content, Member
from arrayfs.core.model.tensor import Checksum, Tensor
from arrayfs.core.runtime.engine import Engine

# A deeper or longer name stays one component, since the kernel bounds a whole path.
_NESTED_PARTS = 32
_NESTED_BYTES = 512
_TENSOR_BYTES = 1000


@dataclasses.dataclass(eq=False, repr=False)
class Checkpoint(Content):
    kind = "checkpoint"

    engine: Engine
    name: str
    format: str
    tensors: Sequence[Tensor]
    """They have distinct names, and come in the order in which they are best read."""
    metadata: Mapping[str, Any]
    carried: Mapping[str, str]
    """The metadata that a converted file gets."""
    checksums: Sequence[Checksum] = ()
    """The checksums that belong to no tensor."""

    @property
    def footprint(self) -> int:
        """About how much memory it takes."""
        texts = sum(len(key) + len(value) for key, value in self.carried.items())
        return texts + sum(_TENSOR_BYTES + len(tensor.name) for tensor in self.tensors)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Checkpoint":
        return type(self)(self.engine, self.name, self.format, tensors, self.metadata, self.carried)

    async def describe(self) -> dict[str, Any]:
        shown, hidden = {}, {}
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.name):
            facts = {"dtype": tensor.dtype, "shape": list(tensor.shape)}
            if tensor.flaw:
                hidden[tensor.name] = facts | {"reason": tensor.reason}
            else:
                shown[tensor.name] = facts
        return {"metadata": dict(self.metadata), "tensors": shown, "unreadable": hidden}

    async def member(self, name: str) -> Content | None:
        tensor, branch = self._leaves.get(name), self._branch(name)
        if tensor and not tensor.flaw:
            return _Parent(await tensor.open(), branch) if branch else await tensor.open()
        if tensor and not branch:
            raise Damaged(tensor.reason)
        return branch

    async def members(self) -> AsyncGenerator[Member]:
        """A flawed tensor is not listed, so that `find` and `cp -r` get through."""
        shown = (name for name, tensor in self._leaves.items() if not tensor.flaw)
        for name in sorted({*shown, *self._nested}):
            yield Member(name)

    def _parts(self) -> Iterator[tuple[list[str], Tensor]]:
        for tensor in self.tensors:
            parts = tensor.name.split("/")
            size = len(tensor.name.encode(errors="surrogatepass"))
            fits = len(parts) <= _NESTED_PARTS and size <= _NESTED_BYTES
            yield (parts if fits else [tensor.name]), tensor

    @functools.cached_property
    def _leaves(self) -> dict[str, Tensor]:
        return {parts[0]: tensor for parts, tensor in self._parts() if len(parts) == 1}

    @functools.cached_property
    def _nested(self) -> dict[str, list[Tensor]]:
        nested: dict[str, list[Tensor]] = {}
        for parts, tensor in self._parts():
            if len(parts) > 1:
                nested.setdefault(parts[0], []).append(tensor)
        return nested

    def _branch(self, name: str) -> "Checkpoint | None":
        if name not in self._nested:
            return None
        tensors = [
            dataclasses.replace(tensor, name=tensor.name[len(name) + 1 :])
            for tensor in self._nested[name]
        ]
        return _Branch(self.engine, self.name, self.format, tensors, {}, self.carried)

    async def paths(self, own_names: Callable[[Content], set[str]]) -> dict[str, str]:
        """Each tensor's path as a listing spells it. `own_names` gives the names to escape."""
        ours, array_names, paths = own_names(self), None, {}
        shown = {tensor.name: tensor for tensor in self.tensors if not tensor.flaw}
        for parts, tensor in self._parts():
            path = [names.escape(parts[0], ours)]
            for depth in range(1, len(parts)):
                if parent := shown.get("/".join(parts[:depth])):
                    array_names = array_names or own_names(await parent.open())
                path.append(names.escape(parts[depth], (parent and array_names) or ours))
            paths[tensor.name] = "/".join(path)
        return paths


class _Branch(Checkpoint):
    """The tensors below a `/`, under the rest of their names."""

    kind = "group"


class _Parent(View):
    """The tensor `a`, where there is an `a/b` too."""

    is_transparent = True

    def __init__(self, base: Array, branch: Checkpoint) -> None:
        super().__init__(base, base.axes, base.dtype)
        self._branch = branch

    async def member(self, name: str) -> Content | None:
        return await self._branch.member(name)

    def members(self) -> AsyncGenerator[Member]:
        return self._branch.members()
