"""The bintensors format."""

from arrayfs.core.formats.descriptor import Format, Lazy
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.content import Encoding

FORMAT = Format(
    "bintensors",
    open_file=Lazy(__name__, "file:open_file"),
    guess_file=Lazy(__name__, "file:guess_file"),
    suffixes=(".bt",),
    container=Lazy(__name__, "file:CONTAINER"),
    encodings=[Encoding("data.bt", Checkpoint, Lazy(__name__, "file:encode"))],
)
