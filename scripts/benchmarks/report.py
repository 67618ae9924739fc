"""Figures, their verdicts, and the table that shows them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, Self

Verdict = Literal["met", "MISSED", "FAILED", "not compared"]


@dataclass(frozen=True)
class Figure:
    """One value for each run."""

    values: Sequence[float]
    unit: str
    digits: int = 0
    name: str = ""
    cpu_seconds: float | None = None

    def __str__(self) -> str:
        low, middle, high = (f"{f(self.values):,.{self.digits}f}" for f in (min, median, max))
        spread = "" if low == high else f" ({low} to {high})"
        cpu = "" if self.cpu_seconds is None else f", {self.cpu_seconds:.1f} s CPU"
        return f"{middle} {self.unit}{spread}{cpu}"


@dataclass(frozen=True)
class Row:
    work: str
    target: str
    verdict: Verdict
    measured: Figure | None = None
    # Fastest first. The table shows that one; the JSON keeps them all.
    peers: Sequence[Figure] = ()
    ratio: float | None = None
    at_least: float | None = None
    # The ratio that pyfuse3 reaches when it serves the result from memory.
    ceiling: float | None = None

    @classmethod
    def against_peers(
        cls, work: str, ours: Figure, peers: Sequence[Figure], at_least: float
    ) -> Self:
        target = f"{at_least}× or better"
        if not peers:
            return cls(work, target, "not compared", ours)
        peers = sorted(peers, key=lambda peer: -median(peer.values))
        ratio = median(ours.values) / median(peers[0].values)
        verdict: Verdict = "met" if ratio >= at_least else "MISSED"
        return cls(work, target, verdict, ours, peers, ratio, at_least)

    @classmethod
    def beside(cls, work: str, ours: Figure, other: Figure) -> Self:
        ratio = median(ours.values) / median(other.values)
        return cls(work, "reported", "not compared", ours, [other], ratio)

    @classmethod
    def limit(cls, work: str, measured: Figure, target: str, *, under: float) -> Self:
        """A limit must hold in every run, not just in the median one."""
        return cls(work, target, "met" if max(measured.values) < under else "MISSED", measured)


def markdown(rows: Iterable[Row]) -> str:
    lines = [["Work", "arrayfs", "Peer", "Ratio", "Target", "Result"], ["---"] * 6]
    for row in rows:
        peer = f"{row.peers[0].name}: {row.peers[0]}" if row.peers else ""
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}×"
        lines.append([row.work, str(row.measured or ""), peer, ratio, row.target, row.verdict])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
