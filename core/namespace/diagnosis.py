"""The answer to `arrayfs why`."""

from collections.abc import Sequence
from contextlib import aclosing, closing, suppress

from arrayfs.core.base.errors import sentence_of
from arrayfs.core.base.limits import KiB
from arrayfs.core.namespace.modes import Audience
from arrayfs.core.namespace.nodes import Directory, FileNode
from arrayfs.core.namespace.plain import Namespace
from arrayfs.core.namespace.resolver import walk
from arrayfs.core.stores.permissions import Permissions

_SAMPLE_BYTES = 128 * KiB


async def permissions_needed(tree: Namespace, names: Sequence[str]) -> Permissions | None:
    """Who may read the path and all that opening it touches, which its errors may name."""
    assert tree.modes
    audience = Audience(tree.modes, None)
    await audience.include("/".join(names))
    if any(name.endswith("@") for name in names):
        with suppress(Exception):  # What was touched up to the failure has been counted.
            await walk(tree.root(audience), names)
    return audience.permissions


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
