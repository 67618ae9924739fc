"""Bags of records, of Granular or of bagz."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "bag",
    claim_file=Lazy(__name__, "dataset:open_named_bag"),
    guess_file=Lazy(__name__, "dataset:guess_bag"),
    guess_folder=Lazy(__name__, "dataset:open_bag_shards"),
    suffixes=(".bag", ".bagz"),
)
