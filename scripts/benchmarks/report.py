"""Figures, their verdicts, and the tables that show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, Self

from scripts.benchmarks.cpu import Cpu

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
class Cost:
    """The CPU of each run over `size` bytes, which are in so many `chunks` if not 0."""

    runs: Sequence[Cpu]
    size: int
    chunks: int

    def cells(self) -> list[str]:
        loop, process = median(r.loop for r in self.runs), median(r.process for r in self.runs)
        cells = []
        for seconds in loop, process:
            each = f"{seconds / self.chunks * 1e6:,.0f} µs" if self.chunks else ""
            cells += [f"{seconds:.3f} s", f"{seconds / self.size * 2**30:.3f} s", each]
        # All other threads can be multiplied, so with enough cores only the event loop is full.
        return [*cells, f"{self.size / 1e9 / loop:,.1f} GB/s" if loop else ""]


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
    cost: Cost | None = None

    @classmethod
    def against_peers(
        cls, work: str, ours: Figure, peers: Sequence[Figure], at_least: float | None
    ) -> Self:
        target = f"{at_least}× or better" if at_least else "reported"
        if not peers:
            return cls(work, target, "not compared", ours)
        peers = sorted(peers, key=lambda peer: -median(peer.values))
        ratio = median(ours.values) / median(peers[0].values)
        if at_least is None:
            return cls(work, target, "not compared", ours, peers, ratio)
        verdict: Verdict = "met" if ratio >= at_least else "MISSED"
        return cls(work, target, verdict, ours, peers, ratio, at_least)

    @classmethod
    def limit(cls, work: str, measured: Figure, target: str, *, under: float) -> Self:
        """A limit must hold in every run, not just in the median one."""
        return cls(work, target, "met" if max(measured.values) < under else "MISSED", measured)


def markdown(rows: Sequence[Row]) -> str:
    """The results, and then the CPU of those that have a `cost`."""
    lines = []
    for row in rows:
        peer = f"{row.peers[0].name}: {row.peers[0]}" if row.peers else ""
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}×"
        lines.append([row.work, str(row.measured or ""), peer, ratio, row.target, row.verdict])
    tables = [_table(["Work", "arrayfs", "Peer", "Ratio", "Target", "Result"], lines)]
    if costs := [[row.work, *row.cost.cells()] for row in rows if row.cost]:
        shares = "a GiB", "a chunk"
        head = ["CPU", "Event loop", *shares, "Process", *shares, "Most on a large node (estimate)"]
        tables.append(_table(head, costs))
    return "\n\n".join(tables)


def _table(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])
