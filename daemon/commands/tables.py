"""`arrayfs info` of a checkpoint. Plain text, since there may be many thousands of rows."""

from collections.abc import Iterator

from arrayfs.core.base.errors import brief
from arrayfs.core.base.limits import human_size
from arrayfs.core.model.checkpoint import Checkpoint
from arrayfs.core.model.manifest import Manifest
from arrayfs.core.model.tensor import Flaw
from arrayfs.daemon.terminal import counted, printable, text_width

_WIDEST_COLUMN = 100  # One long name must not push every row apart.
_SHOWN_METADATA = 20


def checkpoint_table(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[str]:
    tensors = sorted(manifest.tensors, key=lambda tensor: tensor.name)
    sized = [tensor for tensor in tensors if tensor.flaw in (None, Flaw.PACKED)]
    rows = [("name", "dtype", "shape", "parameters", "bytes")]
    rows += [
        (printable(t.name), t.dtype, str(list(t.shape)), f"{t.elements:,}", f"{t.size:,}")
        for t in sized
    ]
    parameters, size = sum(t.elements for t in sized), sum(t.size for t in sized)
    rows.append((counted(len(sized), "tensor"), "", "", f"{parameters:,}", f"{size:,}"))
    widths = [
        min(_WIDEST_COLUMN, max(map(text_width, column))) for column in zip(*rows, strict=True)
    ]

    yield printable(f"{checkpoint.name}: {checkpoint.format} checkpoint, {human_size(size)}")
    for key, value in list(manifest.metadata.items())[:_SHOWN_METADATA]:
        yield printable(f"  {key}: {brief(value)}")
    if len(manifest.metadata) > _SHOWN_METADATA:
        yield f"  and {len(manifest.metadata) - _SHOWN_METADATA:,} more; see --json"
    yield ""
    for row in rows:
        padding = [
            " " * (width - text_width(cell)) for cell, width in zip(row, widths, strict=True)
        ]
        left = [cell + spaces for cell, spaces in zip(row[:3], padding[:3], strict=True)]
        right = [spaces + cell for cell, spaces in zip(row[3:], padding[3:], strict=True)]
        yield "  ".join(left + right)
    if flawed := [tensor for tensor in tensors if tensor.flaw]:
        yield "\nNot shown as arrays:"
        yield from (f"  {printable(tensor.reason)}" for tensor in flawed)
