"""How long work tells where it is."""


class Meter:
    """Shows nothing. A subclass may, from any thread."""

    def begin(self, step: str, total: int | None, unit: str) -> None:
        """`unit` is `rows`, `bytes` or `objects`."""

    def advance(self, amount: int) -> None:
        """So much more of the step is done."""
