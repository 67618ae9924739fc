"""N5 containers."""

from arrayfs.core.formats.descriptor import Format, Lazy

FORMAT = Format(
    "n5",
    open_folder=Lazy(__name__, "container:open_n5"),
    markers=("attributes.json",),
    writers={"n5": Lazy(__name__, "writing:N5Writer")},
)
