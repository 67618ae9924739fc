"""Checking the metadata of arrays whose format, being from another package, does not ask for it."""

from weakref import WeakSet

from arrayfs.core.api.arrays.ordering import stored_under
from arrayfs.core.io.folder import read_json
from arrayfs.core.model.array import Array
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.model.marker import Marker
from arrayfs.core.writing.writer import writer_of

_noted: WeakSet[ChunkedArray] = WeakSet()


async def note_opened(view: Array) -> None:
    """Call this right after opening, while the array's metadata is still cached."""
    array = stored_under(view)
    if array is None or array.check or array in _noted or (writer := writer_of(array)) is None:
        return
    _noted.add(array)
    folder = writer.metadata_folder(array)
    # An array that is yet to be published has no metadata, or is not listed in it.
    document = await read_json(folder, writer.marker)
    if document and writer.reopen(array, folder, document):
        array.depend_on(Marker(folder, writer.marker, document))
