"""`verify`: digests on standard output, as they come, and a progress bar on a terminal."""

import sys

from rich.progress import Progress

from arrayfs.core.base.errors import BadRequest, Damaged
from arrayfs.core.base.limits import human_size
from arrayfs.core.namespace import registry
from arrayfs.core.namespace.inside import InsideDirectory
from arrayfs.core.verify.audit import Audit
from arrayfs.daemon.commands.browse import enter, open_location
from arrayfs.daemon.commands.progress import byte_progress
from arrayfs.daemon.settings import Settings
from arrayfs.daemon.terminal import counted, printable


class _ShownAudit(Audit):
    def __init__(self, progress: Progress) -> None:
        super().__init__(registry.verifiers())
        self._progress = progress
        self._bar = progress.add_task("", total=None)

    def damaged(self, message: str) -> None:
        if message not in self.faults:
            _say(f"DAMAGED  {message}")
        super().damaged(message)

    def hashed(self, name: str, digest: str) -> None:
        _say(f"{digest}  {name}")

    def skip(self, name: str, reason: str) -> None:
        super().skip(name, reason)
        _say(f"SKIPPED  {name}: {reason}")

    def absent(self, name: str, count: int, chunks: int) -> None:
        super().absent(name, count, chunks)
        _say(f"ABSENT  {name}: {count:,} of {counted(chunks, 'chunk')}, read as the fill value")

    def stray(self, name: str) -> None:
        super().stray(name)
        _say(f"STRAY  {name}: it belongs to no chunk")

    def advance(self, size: int) -> None:
        super().advance(size)
        self._progress.update(self._bar, total=self.total, completed=self.done)


def _say(line: str) -> None:
    print(printable(line))


async def verify_location(location: str, settings: Settings) -> None:
    progress = byte_progress()
    async with open_location(location, settings, own_views=True) as (root, names):
        try:
            node = await enter(root, names)
        except Damaged as error:
            _say(f"DAMAGED  {error}")
            raise Damaged("it is too damaged to be opened") from error
        if not isinstance(node, InsideDirectory):
            raise BadRequest(f"{'/'.join(names) or location}: not of any format that arrayfs knows")
        with progress:
            audit = _ShownAudit(progress)
            digest = await audit.verify(node.content)
    if count := len(audit.faults):
        raise Damaged(f"{node.content.name}: {counted(count, 'damaged part')}")
    _say(f"{digest}  {node.content.name}")
    counts = {
        "stored checksums matched": audit.checksums,
        "absent chunks": audit.absent_chunks,
        "objects that belong to no chunk": len(audit.strays),
    }
    details = "".join(f"; {what}: {count:,}" for what, count in counts.items() if count)
    print(f"No damage found in {human_size(audit.done)}{details}", file=sys.stderr)
