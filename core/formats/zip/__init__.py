"""Zip archives, as groups of files."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format("zip", guess_file=Lazy(__name__, "group:guess_file"), suffixes=(".zip",))
