"""The benchmarks behind `scripts/bench`.

A family of cases is one module, named in `FAMILIES`. It holds its data builders, its readers
and its `@case` functions; `mount.py` is the model.

Method: every run has a fresh mount and a fresh reader process, against a fake GCS on loopback
that shares the machine's cores. Contenders take turns. The clock covers opening and reading,
but not starting a process, importing, mounting or checking the result.
"""

FAMILIES = (
    "headline",
    "mount",
    "formats",
    "views",
    "checkpoints",
    "records",
    "datasets",
    "service",
    "stalls",
    "writes",
)
