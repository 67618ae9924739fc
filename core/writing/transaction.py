"""Writes that are held back in memory, and then stored with one put for each object."""

import copy
import itertools
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import trio
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, Changed, ReadOnly, TooLarge
from arrayfs.core.base.limits import KiB, human_size
from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array, View
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.context import ReadContext
from arrayfs.core.stores.backend import Condition, Expected, Span
from arrayfs.core.writing.patches import Change, Patch, cut_axis, outer_index, split
from arrayfs.core.writing.rewriting import CONCURRENT_OBJECTS, expectation, is_same, rewrite
from arrayfs.core.writing.storage import Storage
from arrayfs.core.writing.targets import storage_of

_PATCH_OVERHEAD = KiB // 2
_MOST_PATCHES = 256


class _Seen(NamedTuple):
    storage: Storage
    name: str
    version: Expected


class Transaction:
    """Nothing is stored until `commit`. It may span arrays, which must share an engine.

    With `repeatable_read`, what it has read must not change until the commit. With `atomic` it
    may involve only one object, since no store can replace several at once.
    """

    def __init__(self, *, atomic: bool = False, repeatable_read: bool = False) -> None:
        self._atomic = atomic
        self._repeatable = repeatable_read
        self._changes: dict[Hashable, Change] = {}
        self._seen: dict[Hashable, _Seen] = {}
        self._held = 0
        self._charge = ExitStack()
        self._turn = trio.Lock()
        self._ended = False

    async def hold(self, storage: Storage, patch: Patch) -> None:
        """Take a copy of `patch`: all of it, or after a failure none."""
        engine = storage.array.engine
        size = patch.values.size * (storage.fill.itemsize + (patch.mask is not None))
        async with self._turn:
            self._check_open()
            if self._held + size > engine.budget // 2:
                raise TooLarge(
                    f"{storage.array.name}: the transaction would hold more than "
                    f"{human_size(engine.budget // 2)}, half the memory budget; commit sooner"
                )
            merged = await engine.compute(partial(self._merged, storage, patch), size)
            self._check_open()
            for change in merged:
                edits = self._changes.setdefault(_identity(storage, change.name), change).edits
                if edits is not change.edits:
                    self._held -= sum(_size(edits.get(cell, ())) for cell in change.edits)
                    edits.update(change.edits)
                self._held += sum(map(_size, change.edits.values()))
            self._charge.close()
            self._charge.enter_context(engine.cache.charge(self._held))

    def _merged(self, storage: Storage, patch: Patch) -> list[Change]:
        """What will be held for each chunk that `patch` touches."""
        changes = list(split(storage, patch))
        for _, name, edits in changes:
            held = self._changes.get(_identity(storage, name))
            if held and _layout(held.storage) != _layout(storage):
                raise Changed(f"{storage.array.name}: resized or replaced within the transaction")
            for cell, (part,) in edits.items():
                values = part.converted() if part.casts else part.values.copy()
                own = Patch(part.indices, values, None if part.mask is None else part.mask.copy())
                earlier = held.edits.get(cell, []) if held else []
                edits[cell] = _folded([*earlier, own], storage.extent(cell))
        return changes

    def view(self, array: Array) -> Array:
        """`array` as the transaction sees it, with the writes that it holds."""
        if isinstance(array, View):
            rebased = copy.copy(array)
            rebased.base = self.view(array.base)
            return rebased
        try:
            return _Overlay(self, storage_of(array))
        except ReadOnly as error:
            if self._repeatable and array.format != "computed":
                raise BadRequest(f"reads cannot be made repeatable, since {error}") from error
            return array

    async def read(
        self, storage: Storage, region: Region, out: NDArray[Any], context: ReadContext
    ) -> None:
        self._check_open()
        await storage.prepare()
        cuts = list(map(cut_axis, region, storage.chunk_shape))
        cells = itertools.product(*([cut[0] for cut in axis] for axis in cuts))
        names = list(dict.fromkeys(map(storage.name_of, cells)))
        if self._repeatable:
            # If an object is at one version before and after, that is the version read.
            unseen = [name for name in names if _identity(storage, name) not in self._seen]
            await for_each(partial(self._observe, storage), unseen, CONCURRENT_OBJECTS)
            await storage.array.read_with(region, out, replace(context, since=trio.current_time()))
            await for_each(partial(self._observe, storage), names, CONCURRENT_OBJECTS)
        else:
            await storage.array.read_with(region, out, context)
        held = [self._changes.get(_identity(storage, name)) for name in names]
        edits = {cell: each for change in held if change for cell, each in change.edits.items()}

        def overlay() -> None:
            for picks in itertools.product(*cuts):
                if patches := edits.get(cell := tuple(pick[0] for pick in picks)):
                    inside = outer_index([pick[1] for pick in picks])
                    at = outer_index([pick[2] for pick in picks])
                    chunk = np.empty(storage.extent(cell), out.dtype)
                    chunk[inside] = out[at]
                    for patch in patches:
                        patch.apply(chunk)
                    out[at] = chunk[inside]

        if edits:
            await storage.array.engine.compute(overlay, storage.chunk_bytes)

    async def _observe(self, storage: Storage, name: str) -> None:
        """Note the version of an object, or raise Changed if another has been noted."""
        folder = storage.folder.fresh()
        stored = await folder.read(name, Span(0, 1), limit=storage.array.stored_limit)
        version = expectation(stored.info if stored else None)
        first = self._seen.setdefault(_identity(storage, name), _Seen(storage, name, version))
        if not is_same(first.version, version):
            raise Changed(f"{folder.locate(name)}: another writer changed it after it was read")

    async def commit(self) -> None:
        """End it. After a failure each object is wholly old or new."""

        async def store(item: tuple[Hashable, Change]) -> None:
            seen = self._seen.get(item[0])
            await rewrite(item[1], seen.version if seen else Condition.ANY)

        try:
            async with self._turn:
                self._check_open()
                self._ended = True
                involved = len({*self._changes, *self._seen})
                if self._atomic and self._changes and involved > 1:
                    raise BadRequest(
                        f"{next(iter(self._changes.values())).storage.array.name}: an atomic "
                        f"commit can involve one chunk or shard, not {involved}; none was written"
                    )
                if involved > 1 or not self._changes:
                    seen = list(self._seen.values())
                    await for_each(lambda s: self._observe(*s[:2]), seen, CONCURRENT_OBJECTS)
                await for_each(store, list(self._changes.items()), CONCURRENT_OBJECTS)
        finally:
            self.abort()

    def abort(self) -> None:
        """End it, and drop what it holds."""
        self._ended = True
        self._changes = {}
        self._charge.close()

    def _check_open(self) -> None:
        if self._ended:
            raise BadRequest("the transaction has ended")


class _Overlay(View):
    def __init__(self, transaction: Transaction, storage: Storage) -> None:
        super().__init__(storage.array, storage.array.axes, storage.array.dtype)
        self._read = partial(transaction.read, storage)

    async def read_with(self, region: Region, out: NDArray[Any], context: ReadContext) -> None:
        await self._read(region, out, context)


def _identity(storage: Storage, name: str) -> Hashable:
    """The same however the array was opened."""
    return storage.folder.realm, storage.folder.locate(name)


def _layout(storage: Storage) -> Hashable:
    return storage.array.shape, storage.chunk_shape, storage.shard_shape, storage.array.dtype


def _size(patches: Sequence[Patch]) -> int:
    masks = sum(patch.mask.size for patch in patches if patch.mask is not None)
    return masks + sum(patch.values.nbytes + _PATCH_OVERHEAD for patch in patches)


def _folded(patches: list[Patch], extent: tuple[int, ...]) -> list[Patch]:
    """The same edits, as one patch if they may cover the chunk or have grown too many."""
    if patches[-1].covers(extent):
        return patches[-1:]
    elements = regions.count(regions.whole(extent))
    # A first patch that spans the chunk is not counted, or each later one would copy it.
    sizes = [patch.values.size for patch in patches[patches[0].values.shape == extent :]]
    if sum(sizes) < elements and len(patches) < _MOST_PATCHES:
        return patches
    values, mask = np.zeros(extent, patches[0].values.dtype), np.zeros(extent, bool)
    for patch in patches:
        patch.apply(values)
        mask[outer_index(patch.indices)] |= True if patch.mask is None else patch.mask
    return [Patch(regions.whole(extent), values, None if mask.all() else mask)]
