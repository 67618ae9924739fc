"""The planner against a model that looks at one index at a time."""

import itertools
import random

import numpy as np
import pytest

from arrayfs.core.model.planner import group_rows, plan_tasks, plan_uneven_tasks
from arrayfs.core.numeric.edges import Edges
from arrayfs.core.numeric.regions import Grid

LARGEST = (1 << 63) - 1


def expected(indices, length, place):
    """`place` gives the cell, start and size of an index's chunk, and which part of it that is."""
    tasks = []
    for (cell, start, size, _), run in itertools.groupby(enumerate(indices), lambda p: place(p[1])):
        positions, members = zip(*run, strict=True)
        wanted = members[0] - start, members[-1] - start + 1
        tasks.append([cell, *wanted, positions[0], positions[-1] + 1, min(size, length - start)])
    return tasks


def assert_even(indices, length, size, part):
    tasks = plan_tasks((indices,), [length], [size], [Grid(part)])
    assert tasks[:, :, 0].tolist() == expected(
        indices, length, lambda at: (at // size, at - at % size, size, at % size // part)
    ), (indices, length, size, part)


def random_indices(rng, length):
    return range(length)[rng.randrange(length) : rng.randint(0, 2 * length) : rng.randint(1, 9)]


def test_even_chunks_and_their_parts():
    rng = random.Random(0)
    for _ in range(2000):
        length, size = rng.randint(1, 80), rng.randint(1, 20)
        assert_even(random_indices(rng, length), length, size, rng.randint(1, size))


def test_uneven_chunks():
    rng = random.Random(0)
    for _ in range(1000):
        runs = tuple((rng.choice([1, 2, 5, 30]), rng.randint(1, 6)) for _ in range(4))
        sizes = [size for size, count in runs for _ in range(count)]
        places = [(cell, sum(sizes[:cell]), n, 0) for cell, n in enumerate(sizes) for _ in range(n)]
        indices = random_indices(rng, length := rng.randint(1, len(places)))
        tasks = plan_uneven_tasks((indices,), [length], [Edges(runs)])
        assert tasks[:, :, 0].tolist() == expected(indices, length, places.__getitem__)


@pytest.mark.parametrize("size", [1, 7, 1 << 62, LARGEST])
@pytest.mark.parametrize(
    "indices", [range(LARGEST - 20, LARGEST), range(3, LARGEST, 1 << 60), range(5, 6, 1 << 80)]
)
def test_the_largest_numbers(indices, size):
    assert_even(indices, LARGEST, size, min(size, 3))
    uneven = plan_uneven_tasks((indices,), [LARGEST], [Edges(((size, LARGEST), (9, LARGEST)))])
    np.testing.assert_array_equal(uneven, plan_tasks((indices,), [LARGEST], [size], [Grid(size)]))


@pytest.mark.parametrize("shape", [(0, 2), (1, 0), (1, 3), (50, 1), (50, 3)])
def test_grouping_rows(shape):
    table = np.random.default_rng(0).integers(0, 3, shape)
    rows = list(map(tuple, table.tolist()))
    assert [(row, members.tolist()) for row, members in group_rows(table)] == [
        (row, [at for at, other in enumerate(rows) if other == row]) for row in sorted(set(rows))
    ]
