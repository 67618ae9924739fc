"""What lies under a view, whether it can be written, and on which grid."""

import numpy as np

from arrayfs.core.base.errors import ReadOnly
from arrayfs.core.model import cf
from arrayfs.core.model.array import Array, View
from arrayfs.core.model.chunked import ChunkedArray
from arrayfs.core.numeric.dtypes import kind_of, widened
from arrayfs.core.numeric.regions import Grid
from arrayfs.core.views.cast import Cast
from arrayfs.core.views.decode import Decoded
from arrayfs.core.views.indexed import Indexed, picked_grid
from arrayfs.core.views.points import Points
from arrayfs.core.writing.encoder import ChunkEncoder


def why_read_only(array: Array) -> str | None:
    """The reason why a write would be refused, or None. This makes no request."""
    try:
        encoder_of(array)
    except ReadOnly as error:
        return str(error)
    return None


def write_grid(array: Array) -> tuple[Grid, ...]:
    """Where to cut `array` so that no two parts share a stored object: its chunks or shards."""
    if not isinstance(array, View):
        return tuple(map(Grid, encoder_of(array).shard_shape))
    encoder_of(array)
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


def encoder_of(array: Array) -> ChunkEncoder:
    """The encoder of the stored array under any views. Raises ReadOnly if it takes no writes."""
    try:
        while isinstance(array, View):
            _check_view(array)
            array = array.base
        if not (isinstance(array, ChunkedArray) and array.writer):
            raise ReadOnly("it is no single array in a format that can be written")
        encoder: ChunkEncoder = array.writer().encoder(array)
        return encoder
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
        if cf.declared_dtype(view.base) != view.base.dtype or (
            cf.is_scaled(view.base) and kind_of(view.dtype) in "fc"
        ):
            raise ReadOnly("its values are packed, which cast= does not undo; use decode=cf")
    elif not (view.is_transparent or isinstance(view, Points | Decoded)):
        raise ReadOnly("this view computes its values, as downsample= and window= do")
