"""Writing a region of an array or view."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.tasks import for_each
from arrayfs.core.model.array import Array
from arrayfs.core.numeric.regions import Region
from arrayfs.core.writing.patches import lower, split
from arrayfs.core.writing.rewriting import CONCURRENT_OBJECTS, rewrite
from arrayfs.core.writing.targets import storage_of
from arrayfs.core.writing.transaction import Transaction


async def write(
    array: Array,
    region: Region,
    values: NDArray[Any],
    transaction: Transaction | None = None,
    *,
    mask: NDArray[np.bool_] | None = None,
) -> None:
    """Store `values`, or only those where `mask` is true. Both are broadcast to the region.

    They may have any strides, and must not change until this returns. Values of another type are
    converted as by `cast=`. After a failure or a cancellation each object is wholly old or new.
    """
    storage = storage_of(array)
    patches = lower(array, region, values, mask)
    await storage.prepare()
    if transaction:
        for patch in patches:
            await transaction.hold(storage, patch)
    else:
        changes = (change for patch in patches for change in split(storage, patch))
        await for_each(rewrite, changes, CONCURRENT_OBJECTS)
