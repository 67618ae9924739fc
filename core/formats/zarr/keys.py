"""The names under which a zarr array's chunks may be stored.

Some writers name them otherwise than their metadata says. Zarr 2.7 and older, for one, could nest
chunks in folders but had no way to say so.
"""

from arrayfs.core.io.plan import KeyPattern
from arrayfs.core.model.chunk_names import Naming

_PATTERNS = [KeyPattern(separator, prefix) for prefix in ((), ("c",)) for separator in "./"]


def namings(declared: KeyPattern, is_stated: bool) -> list[Naming]:
    """`is_stated` is false if `declared` is only the default for metadata that names none."""
    others = [
        Naming(
            pattern,
            is_common=not (is_stated or pattern.prefix),
            # One folder can hold an array of each version.
            owner=".zarray" if declared.prefix and not pattern.prefix else "",
        )
        for pattern in _PATTERNS
    ]
    return [Naming(declared), *others]
