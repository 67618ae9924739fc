"""A checkpoint as a folder: its tensors by name, where a `/` in a name nests."""

import dataclasses
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterator
from typing import Any

from arrayfs.core.base import names
from arrayfs.core.base.errors import Damaged
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.content import Content, Member
from arrayfs.core.model.manifest import Manifest, TensorTable
from arrayfs.core.runtime.engine import Engine

# A deeper or longer name stays one component, since the kernel bounds a whole path.
_NESTED_PARTS = 32
_NESTED_BYTES = 512


@dataclasses.dataclass(eq=False, repr=False)
class Checkpoint(Content):
    """Its manifest lives in the memory cache, and is loaded again if it has been evicted."""

    kind = "checkpoint"

    engine: Engine
    name: str
    format: str
    load: Callable[[], Awaitable[Manifest]]
    key: Hashable = dataclasses.field(default_factory=object)
    """Checkpoints with the same key share their manifest, so it must name a version."""

    async def manifest(self) -> Manifest:
        # One that is too large for the cache is kept too, or every lookup would parse it again.
        most = self.engine.budget // 2
        return await self.engine.cached(self.key, self.load, lambda m: min(m.footprint, most))

    async def checked(self) -> "Checkpoint":
        """Itself, once the manifest has been loaded without an error."""
        await self.manifest()
        return self

    async def tensors(self) -> TensorTable:
        return (await self.manifest()).tensors

    async def with_tensors(self, change: Callable[[TensorTable], TensorTable]) -> "Checkpoint":
        async def load() -> Manifest:
            base = await self.manifest()
            return Manifest(change(base.tensors), base.metadata, base.carried)

        kind = _Group if isinstance(self, _Group) else Checkpoint
        return await kind(self.engine, self.name, self.format, load).checked()

    async def describe(self) -> dict[str, Any]:
        manifest, shown, hidden = await self.manifest(), {}, {}
        for row in manifest.tensors.starting_with(""):
            tensor = manifest.tensors[row]
            facts = {"dtype": tensor.dtype, "shape": list(tensor.shape)}
            if tensor.flaw:
                hidden[tensor.name] = facts | {"reason": tensor.reason}
            else:
                shown[tensor.name] = facts
        return {"metadata": dict(manifest.metadata), "tensors": shown, "unreadable": hidden}

    async def member(self, name: str) -> Content | None:
        return await self._member("", name)

    async def _member(self, prefix: str, name: str) -> Content | None:
        tensors, path = await self.tensors(), prefix + name
        # Below a `/` lie only names that nest, and at the top also those that stay whole.
        is_leaf = _nests(path) and "/" not in name if prefix else not _nests(path)
        tensor, branch = tensors.find(path) if is_leaf else None, None
        if "/" not in name and next(_rows_below(tensors, path + "/"), None) is not None:
            branch = _Branch(self, path + "/")
        if tensor and not tensor.flaw:
            return _Parent(await tensor.open(), branch) if branch else await tensor.open()
        if tensor and not branch:
            raise Damaged(tensor.reason)
        return branch

    async def members(self) -> AsyncGenerator[Member]:
        """A flawed tensor is not listed, so that `find` and `cp -r` get through."""
        tensors = await self.tensors()
        shown = sorted({_parts(t.name)[0] for t in tensors if not t.flaw or _nests(t.name)})
        del tensors  # A listing may stay open for long.
        for name in shown:
            yield Member(name)

    async def paths(self, own_names: Callable[[Content], set[str]]) -> dict[str, str]:
        """Each tensor's path as a listing spells it. `own_names` gives the names to escape."""
        ours, array_names, paths = own_names(self), None, {}
        tensors = await self.tensors()
        rows = {name: row for row, name in enumerate(tensors.names())}
        for name in rows:
            parts = _parts(name)
            path = [names.escape(parts[0], ours)]
            for depth in range(1, len(parts)):
                row, reserved = rows.get("/".join(parts[:depth])), ours
                if row is not None and not (parent := tensors[row]).flaw:
                    reserved = array_names = array_names or own_names(await parent.open())
                path.append(names.escape(parts[depth], reserved))
            paths[name] = "/".join(path)
        return paths


def _nests(name: str) -> bool:
    return (
        0 < name.count("/") < _NESTED_PARTS
        and len(name.encode(errors="surrogatepass")) <= _NESTED_BYTES
    )


def _parts(name: str) -> list[str]:
    return name.split("/") if _nests(name) else [name]


def _rows_below(tensors: TensorTable, prefix: str) -> Iterator[int]:
    return (row for row in tensors.starting_with(prefix) if _nests(tensors.name(row)))


class _Group(Checkpoint):
    """The tensors below a `/`, or a view of them."""

    kind = "group"


class _Branch(_Group):
    """The tensors of `root` whose names start with `prefix`, under the rest of their names."""

    def __init__(self, root: Checkpoint, prefix: str) -> None:
        super().__init__(root.engine, root.name, root.format, self.manifest)
        self._root = root
        self._prefix = prefix

    async def manifest(self) -> Manifest:
        """It is not cached, since each of many branches would be charged for the whole."""
        whole = await self._root.manifest()
        tensors, rows = whole.tensors, sorted(_rows_below(whole.tensors, self._prefix))
        table = TensorTable(
            [tensors.name(row)[len(self._prefix) :] for row in rows],
            lambda row, name: dataclasses.replace(tensors[rows[row]], name=name),
            tensors.footprint,
        )
        return Manifest(table, {}, whole.carried)

    async def member(self, name: str) -> Content | None:
        return await self._root._member(self._prefix, name)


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
