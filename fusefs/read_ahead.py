"""Readahead for each file. The kernel copies the mount's setting, which root can change, at `open`.

Checkpoints are mapped and then read through, and the usual 128 KiB a request hold that back. For
other files more would only make each random touch of a mapping fetch more.
"""

from contextlib import suppress
from pathlib import Path

from arrayfs.core.base.limits import KiB, MiB
from arrayfs.core.namespace.registry import MAPPED_SUFFIXES

_LARGE_BYTES = 64 * MiB
_WIDE_BYTES = 2 * MiB


class ReadAhead:
    def __init__(self, device: str) -> None:
        self._setting = Path(f"/sys/class/bdi/{device}/read_ahead_kb")
        self._usual: int | None = None
        """The original setting in KiB, or None unless it is raised now."""

    def prepare_for(self, name: str, size: int) -> None:
        """Call just before an `open` is answered. Without root it does nothing."""
        wide = size >= _LARGE_BYTES and name.endswith(MAPPED_SUFFIXES)
        if wide == (self._usual is not None):
            return
        with suppress(OSError):
            if wide:
                usual = int(self._setting.read_text())
                self._setting.write_text(str(max(usual, _WIDE_BYTES // KiB)))
                self._usual = usual
            else:
                self._setting.write_text(str(self._usual))
                self._usual = None
