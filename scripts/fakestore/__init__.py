"""A GCS look-alike on loopback, with a cloud's latency, counters and faults.

    python -m scripts.fakestore ROOT --port 9023 --latency-ms 30 --stream-mbps 100

Every folder directly under ROOT is a bucket. The first line of output is the server's URL. It
speaks enough of the JSON API for gcsfs (STORAGE_EMULATOR_HOST), gcsfuse and TensorStore
(TENSORSTORE_GCS_HTTP_URL), and serves /BUCKET/NAME as plain HTTP with ranges. Uploads (media,
multipart and resumable), rewrites and deletes honour ifGenerationMatch and CRC-32C. They change
only the server's memory, never ROOT.

    GET /_stats                 counts since the last call, as JSON
    GET /_log                   the requests since the last call, as JSON
    GET /_set?fail=0.1&cut=0.1  change any field of `Settings` while it runs
    GET /_reset                 restore the default settings
    PUT /_object?bucket=&name=  hold an object in memory, under any name; also encoding=, updated=
    DELETE /_object?...         drop it
    POST /token                 an OAuth endpoint that grants the `token` setting to anyone

In process, `with Server() as server:` serves from a thread. Do not read a mount of it from the same
process: page faults and NumPy's seeks wait for the mount while they hold the GIL.
"""

from scripts.fakestore.server import Server
from scripts.fakestore.settings import Request, Settings
from scripts.fakestore.storage import Blob, Storage

__all__ = ["Blob", "Request", "Server", "Settings", "Storage"]
