"""The headline figures as one picture: our speed as a multiple of the peer's."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from scripts.benchmarks.report import Row

WIDTH, LEFT, RIGHT, TOP, STEP = 900, 340, 870, 46, 42
COLOURS = {"met": "#1a7f64", "MISSED": "#d9822b"}
INK, FAINT = "#24292f", "#6e7781"


def draw(rows: Sequence[Row]) -> str:
    """SVG. The scale is logarithmic, so half as fast is as long as twice as fast."""
    height = TOP + STEP * len(rows) + 26
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
    head += (
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *_parts(rows, height), "</svg>\n"])


def _parts(rows: Sequence[Row], height: int) -> Iterator[str]:
    powers = [math.log2(n) for row in rows for n in (row.ratio, row.ceiling, row.at_least) if n]
    low, high = min(-1, math.floor(min(powers))), max(1, math.ceil(max(powers)))

    def x(ratio: float) -> float:
        return round(LEFT + 50 + (RIGHT - LEFT - 50) * (math.log2(ratio) - low) / (high - low), 1)

    legend = "Speed as a multiple of the peer's. ▏target"
    if any(row.ceiling for row in rows):
        legend += "    ◇ ceiling: pyfuse3 serving from memory"
    yield _text(10, 22, legend, INK)
    for ratio in (2**power for power in range(low, high + 1)):
        colour = FAINT if ratio == 1 else "#e4e7eb"
        yield f'<path d="M{x(ratio)} {TOP - 8}V{height - 26}" stroke="{colour}"/>'
        yield _text(x(ratio), height - 10, f"{ratio:g}×", FAINT, "middle")
    for number, row in enumerate(rows):
        y = TOP + STEP * number
        yield _text(10, y + 12, row.work.replace("`", ""), INK)
        yield _text(10, y + 28, f"beside {row.peers[0].name.partition(',')[0]}", FAINT)
        yield _text(LEFT + 30, y + 19, f"{row.ratio:.2f}×", COLOURS[row.verdict], "end")
        yield f'<path d="M{x(1)} {y + 4}H{x(row.ratio)}v20H{x(1)}z" fill="{COLOURS[row.verdict]}"/>'
        yield f'<path d="M{x(row.at_least)} {y}v28" stroke="{INK}" stroke-width="2"/>'
        if row.ceiling:
            yield f'<path d="M{x(row.ceiling)} {y + 8}l6 6-6 6-6-6z" fill="#fff" stroke="{INK}"/>'


def _text(x: float, y: float, text: str, colour: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}">{escape(text)}</text>'
