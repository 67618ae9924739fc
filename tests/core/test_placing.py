"""The compiled copy, against NumPy's."""

import random

import numpy as np
import pytest

from arrayfs.core.arrays._rows import copy_rows
from arrayfs.core.arrays.placing import place
from tests.support.samples import ramp


@pytest.mark.parametrize("seed", range(20))
def test_place_writes_what_assignment_does_and_nothing_else(seed):
    rng = random.Random(seed)
    shape = (*rng.choice([(2100,), (3, 700), (45, 1, 50), (7, 20, 15)]), rng.choice([32, 77, 128]))
    values = ramp(shape, rng.choice(["u1", "<i2", ">i2", "f8", "M8[s]"]))[:: rng.choice([1, -1])]
    expected = np.zeros([2 * size + 1 for size in shape], values.dtype.newbyteorder("<"))
    found = expected.copy()
    at = [slice(1, None, 2) if rng.random() < 0.5 else slice(size, 0, -1) for size in shape[:-1]]
    at = (*at, slice(3, 3 + shape[-1]))
    expected[at] = values
    place(found[at], values)
    np.testing.assert_array_equal(found, expected)


def test_the_compiled_copy_refuses_what_it_would_get_wrong():
    out = np.zeros((4, 8), np.uint8)
    for source in out[:3].copy(), out.T.copy().T, out.astype("u2"), np.zeros((), np.uint8):
        with pytest.raises(ValueError, match="rows of bytes"):
            copy_rows(out, source)
