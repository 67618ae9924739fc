"""An array's file that was emptied first. Nothing is stored until every byte has been written."""

import logging
from abc import abstractmethod

import numpy as np

from arrayfs.core.base import limits
from arrayfs.core.base.errors import ArrayfsError, BadRequest, Changed
from arrayfs.core.encodings.npy import npy_header
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import little_endian
from arrayfs.core.numeric.regions import Region
from arrayfs.core.runtime.buffers import Bytes
from arrayfs.core.runtime.engine import Engine
from arrayfs.core.stores.backend import Condition
from arrayfs.core.writing import creating
from arrayfs.core.writing.creating import CLAIM
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.stored import objects_under
from arrayfs.core.writing.write import write
from arrayfs.fusefs.writing.draft import Draft
from arrayfs.fusefs.writing.elements import Form, Mapped, by_tile, parse_form
from arrayfs.fusefs.writing.intervals import Intervals

log = logging.getLogger(__name__)


class WholeDraft(Draft):
    def __init__(self, engine: Engine, name: str, form: Form | None, spool_dir: str) -> None:
        """Without a `form`, a .npy header will give it."""
        super().__init__(engine, name, 0, spool_dir)
        self._has_header = form is None
        self._form = form
        self._written = Intervals()
        self.touch()

    @abstractmethod
    def _accept(self, form: Form) -> None:
        """Raise unless such an array may be written."""

    @abstractmethod
    async def _store_form(self, form: Form) -> None: ...

    @abstractmethod
    async def store_zeros(self) -> None:
        """In place of the elements. It needs no spool, so the file may have been closed."""

    @property
    def is_blank(self) -> bool:
        """Whether it is only a header, of the layout in which the array's file will be shown."""
        if not (form := self._form) or self._spoilt or self.is_whole:
            return False
        dtype = little_endian(form.dtype)
        shown = Form(len(npy_header(form.shape, dtype)), form.shape, dtype)
        return form == shown and list(self._written) == [range(form.start)]

    @property
    def is_whole(self) -> bool:
        return self._form is not None and not self._written.gaps(range(self._form.size))

    @property
    def unfinished(self) -> bool:
        return not (self.is_whole or self._spoilt)

    async def _read(self, span: range) -> Bytes:
        return await self._on_disk(len(span), self._spool.read, span.start, len(span))

    async def _write(self, offset: int, data: bytes) -> None:
        await self._on_disk(len(data), self._spool.write, offset, data)
        self._written.add(range(offset, offset + len(data)))
        self.size = max(self.size, offset + len(data))
        if self._has_header and (self._form is None or offset < self._form.start):
            first = next(iter(self._written), range(0))
            known = 0 if first.start else min(first.stop, 2 * limits.NPY_HEADER_BYTES)
            self._form = parse_form(self.name, self._spool.read(0, known), more=True)
            if self._form:
                self._accept(self._form)
        self._check_size(self.size)

    async def _resize(self, size: int) -> None:
        if self._has_header and self._form and size < self._form.start:
            self._form = None
        self._check_size(size)
        self._spool.resize(size)
        self._written.cut(size)
        self.size = size

    def _check_size(self, size: int) -> None:
        if self._form and size > self._form.size:
            raise BadRequest(
                f"{self.name}: too long: a file of shape {self._form.shape} and dtype "
                f"{self._form.dtype} has {self._form.size:,} bytes"
            )

    async def _store(self) -> None:
        if self._form and self.is_whole:
            await self._store_form(self._form)
            return
        written = sum(map(len, self._written))
        of = f"of {self._form.size:,} bytes" if self._form else "bytes, and no whole header,"
        hint = ""
        if self._form and written == self._form.start and not self.is_blank:
            hint = " (open_memmap needs C order and a little-endian dtype)"
        raise BadRequest(
            f"{self.name}: incomplete: {written:,} {of} were written, so nothing was stored{hint}"
        )

    async def _fill(self, array: Array, form: Form) -> None:
        if form.size == form.start:
            return
        values = Mapped(self._spool, form)

        async def store(tile: Region) -> None:
            await write(array, tile, values[tile])
            values.shed()

        await by_tile(array, regions.whole(array.shape), store)


class ReplacingDraft(WholeDraft):
    def __init__(self, array: Array, has_header: bool, spool_dir: str) -> None:
        form = None if has_header else Form(0, array.shape, array.dtype)
        super().__init__(array.engine, array.name, form, spool_dir)
        self._array = array

    def _accept(self, form: Form) -> None:
        form.check(self._array)

    async def _store_form(self, form: Form) -> None:
        await self._fill(self._array, form)

    async def store_zeros(self) -> None:
        array = self._array

        async def store(tile: Region) -> None:
            zeros = np.broadcast_to(np.zeros((), array.dtype), tuple(map(len, tile)))
            await write(array, tile, zeros)

        await by_tile(array, regions.whole(array.shape), store)


class CreatingDraft(WholeDraft):
    """The `data.npy` of an array that is yet to be."""

    def __init__(self, folder: Folder, spool_dir: str) -> None:
        super().__init__(folder.engine, folder.locate(), None, spool_dir)
        self.published = False
        self._folder = folder
        self._new: creating.Draft | None = None
        self._begun = False

    def _accept(self, form: Form) -> None:
        if self._begun and self._new:
            form.check(self._new.array)
        else:
            format = "n5" if self.name.lower().endswith(".n5") else "zarr3"
            spec = ArraySpec(form.shape, form.dtype, format=format)
            self._new = creating.draft(self._folder, spec)

    async def _store_form(self, form: Form) -> None:
        assert self._new
        if not self._begun:
            await self._claim()
            self._begun = True
        await self._fill(self._new.array, form)
        await self._publish()

    async def store_zeros(self) -> None:
        await self._claim()
        await self._publish()

    async def _publish(self) -> None:
        assert self._new
        if not self.published:
            await self._new.publish()
            self.published = True
            await self._unclaim()

    async def _claim(self) -> None:
        """Chunks are stored on no condition, so only one writer may begin."""
        beaten = Changed(f"{self.name}: another writer was first")
        try:
            await self._folder.write(CLAIM, b'{"version": 1}\n', replaces=Condition.ABSENT)
        except Changed:
            raise beaten from None
        try:
            # Only now, as the first writer may have finished and taken its claim away.
            if (await objects_under(self._folder)).keys() - {CLAIM}:
                raise beaten
        except ArrayfsError:
            await self._unclaim()
            raise

    async def _unclaim(self) -> None:
        try:
            await self._folder.delete(CLAIM)
        except ArrayfsError as error:
            log.warning("%s remains, and can be deleted: %s", self._folder.locate(CLAIM), error)
