"""Granular's record datasets."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "granular",
    open_folder=Lazy(__name__, "dataset:open_granular"),
    markers=("spec.json", "000000/spec.json"),
)
