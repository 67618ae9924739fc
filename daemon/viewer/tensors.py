"""A page of a checkpoint's table of tensors."""

from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.tensor import Flaw, Tensor
from arrayfs.core.namespace.info import describe
from arrayfs.daemon.http import Reply, Request, json_reply
from arrayfs.daemon.viewer.nodes import NodeCache, Path

_PAGE = 1000


async def page(nodes: NodeCache, path: Path, request: Request) -> Reply:
    start, count = request.number("start", 0), request.number("count", 100, _PAGE)
    checkpoint, wanted = await nodes.content(path, Checkpoint), request.query.get("filter", "")
    tensors = [each for each in await checkpoint.tensors() if wanted.lower() in each.name.lower()]
    tensors.sort(key=lambda tensor: tensor.name)
    shown = (await describe(checkpoint))["tensors"]
    rows = [
        {
            "name": tensor.name,
            "path": shown.get(tensor.name, {}).get("path"),
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "parameters": tensor.elements,
            "size": tensor.size if _is_counted(tensor) else None,
            "problem": tensor.reason,
        }
        for tensor in tensors[start : start + count]
    ]
    counted = list(filter(_is_counted, tensors))
    return json_reply(
        {
            "tensors": rows,
            "total": len(tensors),
            "parameters": sum(tensor.elements for tensor in counted),
            "size": sum(tensor.size for tensor in counted),
        }
    )


def _is_counted(tensor: Tensor) -> bool:
    return tensor.flaw in (None, Flaw.PACKED)
