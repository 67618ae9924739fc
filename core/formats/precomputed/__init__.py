"""Neuroglancer precomputed volumes."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "precomputed",
    open_folder=Lazy(__name__, "volume:open_precomputed"),
    markers=("info",),
    folder_suffix="",
    writers={"precomputed": Lazy(__name__, "writing:PrecomputedWriter")},
)
