"""`arrayfs why`: the sentence behind an error number."""

import time

from arrayfs.core.errors import BadRequest
from arrayfs.daemon import control, mounts
from arrayfs.daemon.logs import printable


def explain(path: str) -> bool:
    """Print what is wrong with `path`, and tell whether anything is."""
    found = mounts.locate(path)
    if found is None:
        raise BadRequest(f"{path} is not in an arrayfs mount")
    mount, names = found
    reply = control.ask(mount, {"command": "why", "names": names})
    if names:
        print(printable(reply["sentence"] or f"{path}: nothing is wrong"))
        return bool(reply["sentence"])
    for failure in reply["recent"]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(failure["time"]))
        where = f"{mount.point}/{failure['path']}"
        print(printable(f"{when}  {failure['errno']}  {where}: {failure['sentence']}"))
    if not reply["recent"]:
        print(printable(f"{mount.point}: nothing has failed"))
    return bool(reply["recent"])
