"""The values of a small view, which the page windows and paints itself."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arrayfs.core.base.errors import BadRequest, TooLarge
from arrayfs.core.base.limits import GiB, MiB, human_size
from arrayfs.core.model.array import Array
from arrayfs.core.numeric import regions
from arrayfs.core.numeric.dtypes import kind_of, widened
from arrayfs.daemon.http import Reply, Request, text_reply
from arrayfs.daemon.viewer.nodes import NodeCache, Path

# Far below the limits of a read: someone is waiting, and asks again with each move of a slider.
_BYTES = 64 * MiB
_CHUNKS = 10_000
_DECODED_BYTES = 4 * GiB
_FOR_BROWSERS = {"bool": "uint8", "float16": "float32"}


def facts_of(array: Array) -> dict[str, Any]:
    is_drawn = bool(array.shape) and kind_of(array.dtype) in "biuf"
    return {"item_bytes": array.dtype.itemsize, "is_drawn": is_drawn}


async def plane(nodes: NodeCache, path: Path, request: Request) -> Reply:
    """Real numbers in C order. With `text` in the query, any type, as NumPy prints it."""
    array, as_text = await nodes.content(path, Array), "text" in request.query
    if not as_text and kind_of(array.dtype) not in "biuf":
        raise BadRequest(f"{array.name}: only real numbers can be drawn, not {array.dtype}")
    region, size = regions.whole(array.shape), math.prod(array.shape) * array.dtype.itemsize
    if not 0 < size <= _BYTES:
        raise TooLarge(
            f"{array.name}: a screen holds up to {human_size(_BYTES)}, and cannot be empty, "
            f"but this one is {human_size(size)}"
        )
    cost = array.cost(region)
    if cost.chunks > _CHUNKS or cost.decoded > _DECODED_BYTES:
        raise TooLarge(
            f"{array.name}: this screen would decode {human_size(cost.decoded)} in "
            f"{cost.chunks:,} chunks, over the viewer's limit of {human_size(_DECODED_BYTES)} or "
            f"{_CHUNKS:,} chunks; zoom in, or pick a coarser scale"
        )
    sent = math.prod(array.shape) * _sent_type(array.dtype).itemsize if not as_text else 0
    await request.until_sent.enter_async_context(nodes.memory.reserve(size, sent))
    values = np.empty(array.shape, array.dtype)
    await array.read(region, values)
    return await nodes.engine.compute(partial(_text if as_text else _numbers, values), size)


def _sent_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    name = widened(dtype).name
    return np.dtype(_FOR_BROWSERS.get(name, name))


def _numbers(values: NDArray[Any]) -> Reply:
    sent = values.astype(_sent_type(values.dtype), copy=False)
    data = sent.reshape(-1).view(np.uint8).data
    return Reply(data, "application/octet-stream", headers={"X-Dtype": sent.dtype.name})


def _text(values: NDArray[Any]) -> Reply:
    return text_reply(np.array2string(values, max_line_width=140, floatmode="unique"), 200)
