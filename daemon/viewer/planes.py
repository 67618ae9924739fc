"""The values of a small view, which the page windows and paints itself."""

import math

import numpy as np

from arrayfs.core.arrays import regions
from arrayfs.core.arrays.array import Array
from arrayfs.core.arrays.dtypes import kind_of, widened
from arrayfs.core.errors import BadRequest, TooLarge
from arrayfs.core.limits import GiB, human_size
from arrayfs.daemon.viewer.messages import Reply, Request
from arrayfs.daemon.viewer.places import Path, Places

# Far below the limits of a read: someone is waiting, and asks again with each move of a slider.
_VALUES = 1 << 23
_CHUNKS = 10_000
_DECODED_BYTES = 4 * GiB
_FOR_BROWSERS = {"bool": "uint8", "float16": "float32"}


async def plane(places: Places, path: Path, request: Request) -> Reply:
    array = await places.content(path, Array)
    if kind_of(array.dtype) not in "biuf":
        raise BadRequest(
            f"{array.name}: only real numbers can be drawn, not {array.dtype}; "
            "add a cast= view, or read data.npy"
        )
    region, count = regions.whole(array.shape), math.prod(array.shape)
    if not 0 < count <= _VALUES:
        raise TooLarge(f"{array.name}: a screen shows 1 to {_VALUES:,} values, not {count:,}")
    cost = array.cost(region)
    if cost.chunks > _CHUNKS or cost.decoded > _DECODED_BYTES:
        raise TooLarge(
            f"{array.name}: this screen would decode {human_size(cost.decoded)} in "
            f"{cost.chunks:,} chunks, over the viewer's limit of {human_size(_DECODED_BYTES)} or "
            f"{_CHUNKS:,} chunks; zoom in, or pick a coarser scale"
        )
    name = widened(array.dtype).name
    name = _FOR_BROWSERS.get(name, name)
    async with places.engine.reserve_piece(count * array.dtype.itemsize):
        values = np.empty(array.shape, array.dtype)
        await array.read(region, values)
        data = await places.engine.compute(
            lambda: values.astype(name, copy=False).tobytes(), values.nbytes
        )
    return Reply(data, "application/octet-stream", headers={"X-Dtype": name})
