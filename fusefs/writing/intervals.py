"""A set of positions in a file."""

import bisect
from collections.abc import Iterator


class Intervals:
    def __init__(self) -> None:
        self._edges: list[int] = []
        """The sorted bounds of the intervals: start, stop, start, stop and so on."""

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[range]:
        return map(range, self._edges[::2], self._edges[1::2])

    def add(self, span: range) -> None:
        if span:
            first = bisect.bisect_left(self._edges, span.start)
            last = bisect.bisect_right(self._edges, span.stop)
            self._edges[first:last] = [span.start][first % 2 :] + [span.stop][last % 2 :]

    def cut(self, stop: int) -> None:
        """Drop everything from `stop` on."""
        first = bisect.bisect_left(self._edges, stop)
        self._edges[first:] = [stop] * (first % 2)

    def gaps(self, span: range) -> list[range]:
        """The parts of `span` that are not in the set."""
        first = bisect.bisect_right(self._edges, span.start)
        last = bisect.bisect_left(self._edges, span.stop)
        edges = [span.start][first % 2 :] + self._edges[first:last] + [span.stop][last % 2 :]
        return list(map(range, edges[::2], edges[1::2])) if span else []
