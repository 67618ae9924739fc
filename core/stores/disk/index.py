"""The disk cache's folder. Only native code may open the index in it: see `native/disk/index.h`."""

import hashlib
import os

from arrayfs.core.base.errors import BadRequest
from arrayfs.core.native._native import DISK_FOLDER, Disk
from arrayfs.core.stores.backend import Backend

FOLDER = DISK_FOLDER
TIMEOUT_SECONDS = 10.0


def open_disk(directory: str, capacity: int = 0, backend: Backend | None = None) -> Disk:
    """Make our folder in `directory`. A wrong path raises here; disk faults show later.

    Without a `backend`, the cache can only be measured and cleared.
    """
    realm, url, prefix = "", "", ""
    if backend:
        realm = hashlib.sha256(ascii(backend.realm).encode()).hexdigest()[:32]
        url, prefix = backend.locate(""), backend.locate("/")[:-1]
    names = [name.encode(errors="surrogatepass") for name in (url, prefix)]
    disk = Disk(os.fsencode(directory), realm, names[0], names[1], capacity, TIMEOUT_SECONDS)
    if mistake := disk.claim():
        raise BadRequest(f"cannot use the cache {directory}: {mistake}")
    return disk
