"""Creating, writing and resizing arrays.

A write goes down through the views as a `Patch`, is cut into `Edit`s of chunks, and each stored
object is then replaced once, on the generation that was read. A `Storage` knows one format.
"""

from arrayfs.core.writing.creating import Draft, check_vacant, clear, create, draft
from arrayfs.core.writing.resizing import resize
from arrayfs.core.writing.spec import ArraySpec
from arrayfs.core.writing.stored import stored_cells
from arrayfs.core.writing.targets import why_read_only, write_grid
from arrayfs.core.writing.transaction import Transaction
from arrayfs.core.writing.write import write

__all__ = [
    "ArraySpec",
    "Draft",
    "Transaction",
    "check_vacant",
    "clear",
    "create",
    "draft",
    "resize",
    "stored_cells",
    "why_read_only",
    "write",
    "write_grid",
]
