"""Our own checkpoint, which many processes save at once."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "arrayfs-checkpoint",
    open_folder=Lazy(__name__, "checkpoint:open_partitioned"),
    markers=("arrayfs-checkpoint.json",),
)
