"""A model of the views that is too simple to be wrong, and shares no code with the engine.

Each step draws random arguments, and gives the view's name in a path with the expected result.
"""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction

import ml_dtypes
import numpy as np

INTEGERS = [f"{u}int{bits}" for u in ("", "u") for bits in (4, 8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
NUMBERS = ["bool", *INTEGERS, *FLOATS, "complex64", "complex128"]
OTHERS = ["datetime64[s]", "timedelta64[ms]", "S3", "U2", "u1,f4"]
METHODS = {
    "stride": "bifcMmSUV",
    "mean": "bifc",
    "median": "bifMm",
    "mode": "bifcMmSU",
    "min": "bifMm",
    "max": "bifMm",
}


@dataclass(frozen=True)
class Model:
    values: np.ndarray
    origin: tuple[int, ...]
    labels: tuple[str, ...]
    error: float = 0
    """How far rounding may have moved a float mean."""


def kind(dtype):
    return "i" if dtype.name in INTEGERS else "f" if dtype.name in FLOATS else dtype.kind


def pick(random, items):
    return items[random.integers(len(items))]


def bounds(dtype):
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def random_values(random, shape, dtype):
    """A few values, so that blocks have ties, among them the type's extremes."""
    if kind(dtype) == "i":
        least, most = bounds(dtype)
        pool = [least, least + 1, most - 1, most, most // 2, most // 3, 0, 1, 2, 3, 5]
        pool = np.array(pool, dtype)
    elif kind(dtype) in "fc":
        pool = [*random.normal(0, 100, 8), -1.5, -0.5, 0, 0.5, 255.5, 256]
        if random.random() < 0.5:
            pool += [np.nan, np.inf, -np.inf, 2.0**63, -(2.0**63), 2.0**64, 2.0**31, 1e30]
        with np.errstate(all="ignore"):
            pool = np.array(pool).astype(dtype)
        if kind(dtype) == "c":
            pool.imag = random.integers(-2, 3, len(pool))
    else:
        pool = random.integers(0, 2 if dtype.kind == "b" else 99, 9).astype(dtype)
    pool = random.permutation(pool)[: random.integers(2, len(pool) + 1)]
    return np.asarray(pool[random.integers(len(pool), size=shape)], dtype)


def random_model(random, dtypes, elements=400):
    rank = pick(random, [0, 1, 1, 2, 2, 2, 3, 3, 3, 4])
    longest = round(1.6 * elements ** (1 / max(2, rank)))
    shape = tuple(int(size) for size in random.integers(1, longest + 1, rank))
    origin = tuple(int(random.integers(-20, 20)) * pick(random, [0, 1, 1]) for _ in shape)
    labels = tuple(random.permutation(["x", "y", "z", "channel", "", ""])[:rank].tolist())
    return Model(random_values(random, shape, np.dtype(pick(random, dtypes))), origin, labels)


def _random_index(random, size):
    if size and random.random() < 0.2:
        index = int(random.integers(-size, size))
        return str(index), index
    low, high = int(random.integers(-1, size // 3 + 1)), int(random.integers(size // 2, size + 3))
    ends = [None if random.random() < 0.4 or low < 0 else low, pick(random, [None, high, -1])]
    step = pick(random, [None, None, None, 1, 2, 3, 7, -1, -1, -2, -5])
    parts = [*(ends[::-1] if step and step < 0 else ends), step]
    text = ":".join(pick(random, ["", "None"]) if part is None else str(part) for part in parts)
    return text, slice(*parts)


def slice_step(random, model):
    items, labels = [], []
    rank = model.values.ndim
    first, last = sorted(random.integers(0, rank + 1, 2).tolist())
    for axis in range(rank + 1):
        if random.random() < 0.1 and rank < 5 and not first < axis < last:
            items.append(("None", None))
            labels.append("")
        if axis == first:
            items.append(("...", ...))
        if first <= axis < last:
            labels.append(model.labels[axis])
        elif axis < rank:
            items.append(_random_index(random, model.values.shape[axis]))
            labels += [model.labels[axis]] * isinstance(items[-1][1], slice)
    values = model.values[tuple(index for _, index in items)]
    result = replace(model, values=values, origin=(0,) * values.ndim, labels=tuple(labels))
    return "slice=" + ",".join(text for text, _ in items), result


def _cast_value(value, dtype):
    """One Python number as an integer of `dtype`."""
    least, most = bounds(dtype)
    if isinstance(value, int):
        return (value - least) % (most - least + 1) + least
    return 0 if math.isnan(value.real) else int(min(max(value.real, least), most))


def plain(values):
    """`values` in a type of NumPy's own."""
    if values.dtype.type.__module__ != "ml_dtypes":
        return values
    return values.astype({"i": "i1", "u": "u1"}.get(values.dtype.name[0], "f4"))


def cast_step(random, model):
    if model.error or model.values.dtype.name not in NUMBERS:
        return None
    dtype, values = np.dtype(pick(random, NUMBERS)), plain(model.values)
    if kind(dtype) == "i":
        numbers = [_cast_value(value, dtype) for value in values.ravel().tolist()]
        values = np.array(numbers, dtype).reshape(values.shape)
    else:
        with warnings.catch_warnings(action="ignore"):
            values = (values.real if kind(dtype) == "f" else values).astype(dtype)
    return f"cast={dtype.name}", replace(model, values=values)


def _reduce(block, method):
    items = block.ravel().tolist()
    if method == "mean":
        exact = block.dtype.kind in "biu"
        return round(Fraction(sum(items), len(items))) if exact else sum(items) / len(items)
    if method in ("min", "max"):
        numbers = [item for item in items if item == item]
        return (
            min(numbers, default=math.inf) if method == "min" else max(numbers, default=-math.inf)
        )
    items = np.sort(block, axis=None).tolist()
    if method == "median":
        return items[(len(items) - 1) // 2]
    counts = Counter(items)
    return max(items, key=counts.get)


def downsampled(model, factors, method):
    values, cuts, origin = plain(model.values), [], []
    for low, size, factor in zip(model.origin, values.shape, factors, strict=True):
        if method == "stride":
            origin.append(-(-low // factor))
            cuts.append([at for at in range(size) if (low + at) % factor == 0])
        else:
            origin.append(low // factor)
            blocks = sorted({(low + at) // factor for at in range(size)})
            cuts.append([slice(max(0, b * factor - low), (b + 1) * factor - low) for b in blocks])
    if method == "stride" or set(factors) <= {1}:
        kept = model.values[(*np.ix_(*cuts), ...)] if method == "stride" else model.values
        return replace(model, values=kept, origin=tuple(origin))
    result = np.empty([len(cut) for cut in cuts], values.dtype)
    with np.errstate(all="ignore"):
        for at in np.ndindex(result.shape):
            block = values[tuple(cut[index] for cut, index in zip(cuts, at, strict=True))]
            result[at] = _reduce(block, method)
        result = result.astype(model.values.dtype)
    error = 0
    if method == "mean" and values.dtype.kind in "fc":
        largest = np.abs(values[np.isfinite(values)]).max(initial=1)
        error = float(largest) * 8 * float(np.finfo(np.promote_types(values.dtype, "f4")).eps)
    return replace(model, values=result, origin=tuple(origin), error=error)


def downsample_step(random, model):
    methods = [name for name, kinds in METHODS.items() if kind(model.values.dtype) in kinds]
    method = "stride" if model.error else pick(random, methods)
    factors = [pick(random, [1, 1, 2, 2, 2, 3, 4, 5, 8, 19, 1000]) for _ in model.origin]
    name = "downsample=" + ",".join([*map(str, factors), method])
    return name, downsampled(model, factors, method)


STEPS = [slice_step, cast_step, downsample_step, downsample_step]


def random_chain(random, model, longest=5):
    names = []
    for _ in range(random.integers(1, longest + 1)):
        if step := pick(random, STEPS)(random, model):
            names.append(step[0])
            model = step[1]
    return names, model


def assert_matches(found, expected, error=0, note=""):
    """The sign of a zero and the bits of a NaN are not compared."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), note
    if not error:
        np.testing.assert_array_equal(plain(found), plain(expected), note)
        return
    step = float(ml_dtypes.finfo(found.dtype).eps)
    found, expected = (plain(each).astype("c16") for each in (found, expected))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(found), finite, note)
    np.testing.assert_allclose(found[finite], expected[finite], step, error, err_msg=note)
