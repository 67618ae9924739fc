"""What lies under a view, whether it can be written, and on which grid."""

import numpy as np

from arrayfs.core.base.errors import ReadOnly
from arrayfs.core.formats.n5.blocks import N5Array
from arrayfs.core.formats.n5.writing import N5Storage
from arrayfs.core.formats.precomputed.sharded import ShardedScale
from arrayfs.core.formats.precomputed.unsharded import UnshardedScale
from arrayfs.core.formats.precomputed.writing import ShardedStorage, UnshardedStorage
from arrayfs.core.formats.zarr.array import ZarrArray
from arrayfs.core.formats.zarr.writing import ZarrStorage
from arrayfs.core.model.array import Array, View
from arrayfs.core.numeric.dtypes import widened
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.views.cast import Cast
from arrayfs.core.views.indexed import Indexed, picked_grid
from arrayfs.core.views.points import Points
from arrayfs.core.writing.storage import Storage


def why_read_only(array: Array) -> str | None:
    """The sentence with which a write would be refused. It makes no request."""
    try:
        storage_of(array)
    except ReadOnly as error:
        return str(error)
    return None


def write_grid(array: Array) -> tuple[Grid, ...]:
    """Where to cut `array` so that no two parts share a stored object: its chunks or shards."""
    if not isinstance(array, View):
        return tuple(map(Grid, storage_of(array).shard_shape))
    storage_of(array)
    grids = write_grid(array.base)
    if isinstance(array, Points):
        others = len(array.shape) - array.rank
        return array.grids[: array.rank] + grids[len(grids) - others :]
    if not isinstance(array, Indexed):
        return grids
    return tuple(
        Grid(1) if pick.source is None else picked_grid(grids[pick.source], pick.indices)
        for pick in array.picks
    )


def storage_of(array: Array) -> Storage:
    """That of the stored array under any views. Raises ReadOnly unless all can be written."""
    try:
        while isinstance(array, View):
            _check_view(array)
            array = array.base
        return _storage(array)
    except ReadOnly as error:
        raise ReadOnly(f"{array.name} cannot be written: {error}") from error


def _check_view(view: View) -> None:
    if isinstance(view, Indexed):
        for source, indices, *_ in view.picks:
            repeats = isinstance(indices, tuple) and len(set(indices)) < len(indices)
            if repeats or (source is None and len(indices) > 1):
                raise ReadOnly("this view shows some elements more than once")
    elif isinstance(view, Cast):
        if not np.can_cast(widened(view.dtype), widened(view.base.dtype), "unsafe"):
            raise ReadOnly(f"{view.dtype} cannot be cast back to {view.base.dtype}")
    elif not (view.is_transparent or isinstance(view, Points)):
        raise ReadOnly("this view computes its values, as downsample= and window= do")


def _storage(array: Array) -> Storage:
    if isinstance(array, ZarrArray):
        return ZarrStorage(array)
    if isinstance(array, N5Array):
        return N5Storage(array)
    if isinstance(array, UnshardedScale):
        return UnshardedStorage(array)
    if isinstance(array, ShardedScale):
        return ShardedStorage(array)
    raise ReadOnly("it is no single zarr, N5 or precomputed array")
