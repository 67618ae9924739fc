"""The answer to `arrayfs why`."""

from collections.abc import Sequence
from contextlib import aclosing, closing

from arrayfs.core.base.errors import sentence_of
from arrayfs.core.base.limits import KiB
from arrayfs.core.namespace.nodes import Directory, FileNode
from arrayfs.core.namespace.resolver import walk

_SAMPLE_BYTES = 128 * KiB


async def diagnose(root: Directory, names: Sequence[str]) -> str | None:
    """Why the path cannot be used now; None if it can."""
    try:
        node = await walk(root, names)
        if isinstance(node, FileNode):
            with closing(await node.file().open()) as file:
                await file.read(0, _SAMPLE_BYTES)
        elif isinstance(node, Directory):
            async with aclosing(node.entries()) as entries:
                await anext(entries, None)
    except Exception as error:
        return sentence_of(error)
    return None
