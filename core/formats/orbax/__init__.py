"""Orbax and T5X checkpoints."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "orbax",
    guess_folder=Lazy(__name__, "checkpoint:guess_folder"),
    guess_file=Lazy(__name__, "checkpoint:guess_file"),
    markers=("_METADATA", "_CHECKPOINT_METADATA"),
)
