"""Which stored objects a path stands for, so that what is known of them can be dropped."""

from collections.abc import Sequence

from arrayfs.core.base.names import lies_in
from arrayfs.core.io.bucket import Bucket


def stored_key(names: Sequence[str]) -> tuple[str, bool]:
    """The object or folder that `names` lead to or into, and whether they lead into it."""
    for position, name in enumerate(names):
        if name.endswith("@"):
            return "/".join([*names[:position], name.rstrip("@")]).rstrip("/"), True
    return "/".join(names), False


def depends_on(path: str, names: Sequence[str]) -> bool:
    """Whether what is at `path` may come from the objects that `names` stand for."""
    (key, inside), (changed, _) = stored_key(path.split("/")), stored_key(names)
    return lies_in(key, changed) or (inside and lies_in(changed, key))


async def drop_stored(bucket: Bucket, names: Sequence[str]) -> None:
    # A real name may end in @ too.
    keys = {stored_key(names)[0], "/".join(names)}
    try:
        if bucket.store.disk:
            for key in keys:
                await bucket.store.disk.drop(key)
    finally:
        for key in keys:
            bucket.drop(key)
