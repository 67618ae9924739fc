"""NumPy's `.npy` and `.npz`."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "numpy",
    open_file=Lazy(__name__, "files:open_file"),
    guess_file=Lazy(__name__, "files:guess_file"),
    suffixes=(".npy", ".npz"),
)
