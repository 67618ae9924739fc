"""Native copies, casts and reductions, against NumPy and TensorStore."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts

from arrayfs.core.codecs.delivery import casting, copying, reducing
from arrayfs.core.numeric.placing import place
from arrayfs.core.views import cast, reducers
from tests.core.native.chunks import (
    NUMBERS,
    OTHERS,
    assert_holds_only,
    destination,
    random_shape,
    random_values,
)


def scattered(rng, values):
    """The same values in any layout, or some of them repeated by strides of 0."""
    _, source = destination(rng, values.shape, values.dtype)
    source[...] = values
    if (odds := rng.choice([0, 0, 0, 0, 0.4, 1])) == 0:
        return source
    kept = (slice(1 if rng.random() < odds else None) for _ in values.shape)
    return np.broadcast_to(source[(*kept, ...)], values.shape)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "S5000", *OTHERS], ids=str)
def test_a_copy_writes_what_assignment_does_and_nothing_else(dtype):
    rng, dtype = random.Random(str(dtype)), np.dtype(dtype)
    for _ in range(150 if dtype.kind == "u" else 30):
        shape = random_shape(rng, 200_000 // dtype.itemsize)
        values = scattered(rng, random_values(rng, shape, dtype))
        whole, out = destination(rng, shape, dtype)
        copying(dtype).deliver(values, out)
        assert_holds_only(whole, out, values)


def test_place_broadcasts():
    out = np.zeros((300, 200), "u2")
    for values in np.array(7, "u2"), np.arange(200, dtype="u2"), np.arange(200, dtype=">u2"):
        place(out, values)
        np.testing.assert_array_equal(out, np.broadcast_to(values, out.shape))


def hard_numbers(dtype):
    powers = [sign * 2.0**bits for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
    near = np.add.outer(powers, [-1.5, -1, -0.5, 0, 0.5, 1]).ravel()
    exact = np.array([*near, math.nan, math.inf, -math.inf, -0.0], dtype)
    return np.concatenate([exact, np.nextafter(exact, 0), np.nextafter(exact, 2 * exact)])


@pytest.mark.parametrize("source", NUMBERS)
def test_casts_give_what_numpy_is_made_to(source, monkeypatch):
    monkeypatch.setattr(cast, "casting", lambda *_: None)
    rng = random.Random(source)
    for target in NUMBERS * 6:
        values = random_values(rng, random_shape(rng), source)
        if source[0] == "f":
            hard = hard_numbers(source)[: values.size]
            values.reshape(-1)[: len(hard)] = hard
        values, expected = scattered(rng, values), np.empty(values.shape, target)
        cast.convert(values, expected)
        whole, out = destination(rng, values.shape, target)
        casting(values.dtype, out.dtype).deliver(values, out)
        assert_holds_only(whole, out, expected)


def reduced_by_numpy(values, factors, method):
    """Whole blocks and partial ones apart, as `views/downsample.py` does it."""
    reducer = reducers.REDUCERS[method](values.dtype, math.prod(factors))
    pairs = list(zip(values.shape, factors, strict=True))
    result = np.empty([-(-size // factor) for size, factor in pairs], values.dtype)
    runs = [[(0, n // f, f), (n // f, 1, n % f)] for n, f in pairs]
    for choice in itertools.product(*runs):
        part = [
            slice(at * f, at * f + n * k) for (at, n, k), f in zip(choice, factors, strict=True)
        ]
        blocks = values[(*part, ...)].reshape([size for run in choice for size in run[1:]])
        if blocks.size:
            with np.errstate(all="ignore"):
                result[tuple(slice(at, at + n) for at, n, _ in choice)] = reducer.reduce(blocks)
    return result


@pytest.mark.parametrize("method", ["mean", "min", "max"])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_reductions_give_what_numpy_and_tensorstore_do(dtype, method, monkeypatch):
    monkeypatch.setattr(reducers, "reducing", lambda *_: None)
    rng = random.Random(dtype + method)
    for _ in range(30):
        shape = random_shape(rng, 30_000, rng.randint(1, 4))
        values = random_values(rng, shape, dtype)
        if dtype[0] == "f":
            values[...] = random_values(rng, shape, "i2") / 7
            values.reshape(-1)[:: rng.choice([2, 97])] = math.nan
        values = scattered(rng, values)
        factors = tuple(rng.choice([1, 1, 2, 2, 3, 4, 4, 16]) for _ in shape)
        expected = reduced_by_numpy(values, factors, method)
        if dtype[0] != "f":
            theirs = ts.downsample(ts.array(values.copy()), factors, method)
            np.testing.assert_array_equal(expected, theirs)
        whole, out = destination(rng, expected.shape, dtype)
        reducing(values.dtype, factors, method).deliver(values, out)
        assert_holds_only(whole, out, expected)


@pytest.mark.parametrize("dtype", NUMBERS[:8])
@pytest.mark.parametrize("shape", [(1, 1 << 15), (1, (1 << 15) + 1), (1000, 1000)])
def test_the_mean_of_a_large_block_of_extremes_does_not_overflow(dtype, shape):
    for value in np.iinfo(dtype).min, np.iinfo(dtype).max:
        out = np.empty((1, 1), dtype)
        reducing(out.dtype, shape, "mean").deliver(np.full(shape, value, dtype), out)
        assert out[0, 0] == value


def test_what_native_code_cannot_do_is_declined():
    usual = np.dtype("f4")
    for rare in map(np.dtype, [">u2", "f2", "c8", "M8[s]", "S4", "?", ml_dtypes.float8_e5m2]):
        assert casting(rare, usual) is casting(usual, rare) is reducing(rare, (2,), "max") is None
    assert reducing(usual, (2,), "median") is reducing(usual, (17,), "mean") is None


def test_arrays_that_do_not_fit_a_delivery_are_refused():
    out = np.zeros((4, 8), np.uint8)
    for values in out[:3].copy(), out.astype("u2"), np.zeros((), np.uint8):
        with pytest.raises(ValueError, match="wrong"):
            copying(out.dtype).deliver(values, out)
