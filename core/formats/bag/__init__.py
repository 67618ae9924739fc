"""Bags of records, of Granular or of bagz."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "bag",
    guess_file=Lazy(__name__, "dataset:open_lone_bag"),
    guess_folder=Lazy(__name__, "dataset:open_bag_shards"),
    suffixes=(".bag", ".bagz"),
)
