"""The secrets that a URL can carry: a login before the host, and a signature in the query."""

import re
from contextlib import suppress
from pathlib import Path

_WEB_URL = re.compile(r"(https?://)([^/?]*@)?([^?]*)(\?.*)?", re.IGNORECASE | re.DOTALL)


def without_secrets(source: str) -> str:
    return _WEB_URL.sub(r"\1\3", source)


def hide_from_process_list() -> None:
    """Overwrite the secrets among our arguments, which every user can read in `ps`."""

    def starred(found: re.Match[str]) -> str:
        login, query = found[2] or "", found[4] or ""
        stars = ("*" * (len(login) - 1) + login[-1:], query[:1] + "*" * (len(query) - 1))
        return found[1] + stars[0] + found[3] + stars[1]

    with suppress(OSError):
        shown = Path("/proc/self/cmdline").read_bytes().decode("latin-1")
        hidden = "\0".join(_WEB_URL.sub(starred, word) for word in shown.split("\0"))
        if hidden != shown:
            start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45])
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                memory.seek(start)
                memory.write(hidden.encode("latin-1"))
