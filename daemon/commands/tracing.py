"""`arrayfs trace`: have a mount record its reads, and write them down."""

import json
import os
import sys

from arrayfs.daemon import mounts
from arrayfs.daemon.control import client


def write_trace(path: str, seconds: float, output: str) -> None:
    mount, _ = mounts.containing(path)
    document = client.ask(mount, {"command": "trace", "seconds": seconds})
    if output == "-":
        json.dump(document, sys.stdout)
        return
    # The file is private, because a trace names what every user has read.
    with open(output, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        json.dump(document, file)
    dropped = document["otherData"]["dropped_steps"]
    lost = f" ({dropped:,} more did not fit)" if dropped else ""
    steps = len(document["traceEvents"])
    print(f"Wrote {steps:,} steps{lost} to {output}; open it in https://ui.perfetto.dev")
