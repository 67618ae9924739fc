"""The answer to `arrayfs why`."""

from collections.abc import Sequence
from contextlib import aclosing, closing

from arrayfs.core.limits import KiB
from arrayfs.fusefs.failures import Failures, sentence_of
from arrayfs.fusefs.nodes import Directory, FileNode, walk

_SAMPLE_BYTES = 128 * KiB


async def diagnose(root: Directory, failures: Failures, names: Sequence[str]) -> str | None:
    """Why the path's last read or write failed, or why it cannot be used now; None if it can."""
    path = "/".join(names)
    if failure := failures.unresolved.get(path) or failures.unsaved.get(path):
        return failure.sentence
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
