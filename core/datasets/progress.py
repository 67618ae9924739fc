"""Progress reports from long-running work."""


class Meter:
    """Ignores all reports. A subclass shows them, and may be called from any thread."""

    def begin(self, step: str, total: int | None, unit: str) -> None:
        """`unit` is `rows`, `bytes` or `objects`."""

    def advance(self, amount: int) -> None:
        """Reports that `amount` more units of the step are done."""
