"""Versioned datasets: rows by key, in immutable versions that share what they have in common."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "arrayfs-dataset",
    open_folder=Lazy(__name__, "records:open_dataset"),
    markers=("arrayfs-dataset.json",),
)
