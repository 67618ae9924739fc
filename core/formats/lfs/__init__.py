"""What a clone without Git LFS leaves in place of a large file. It is refused, with the cause."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format("git-lfs", guess_file=Lazy(__name__, "pointer:guess_file"))
