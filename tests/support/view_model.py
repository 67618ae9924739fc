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
import tensorstore as ts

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
        return (min if method == "min" else max)(numbers, default=math.nan)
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


def _random_axis(random, model):
    """An axis, and one of its three names."""
    axis = int(random.integers(model.values.ndim))
    return axis, _name_of(random, model, axis)


def _name_of(random, model, axis):
    return pick(random, [str(axis), str(axis - model.values.ndim), model.labels[axis] or str(axis)])


def _along(model, axis, values):
    origin = tuple(0 if number == axis else low for number, low in enumerate(model.origin))
    return replace(model, values=values, origin=origin)


def label_step(random, model):
    labelled = [axis for axis, label in enumerate(model.labels) if label]
    if not labelled:
        return None
    index, items = [slice(None)] * model.values.ndim, []
    for axis in random.permutation(labelled)[: random.integers(1, 3)]:
        text, index[axis] = _random_index(random, model.values.shape[axis])
        items.append(f"{model.labels[axis]}={text}")
    labels = tuple(name for name, at in zip(model.labels, index, strict=True) if type(at) is slice)
    values = model.values[(*index, ...)]
    result = replace(model, values=values, origin=(0,) * values.ndim, labels=labels)
    return "slice=" + ",".join(items), result


def box_step(random, model):
    """TensorStore indexes by coordinates, so it picks from the numbers of the elements."""
    if not (model.values.ndim and model.values.size):
        return None
    index, items = [], []
    for low, size in zip(model.origin, model.values.shape, strict=True):
        first, last = sorted((low + random.integers(size, size=2)).tolist())
        choices = [(first, last + 1), (None, last + 1), (first, None), (None, None)]
        choices += [(first, last + 1, 2), (last, first - 1, -1), (None, None, -3), (first,)]
        parts = pick(random, choices)
        index.append(slice(*parts) if parts[1:] else first)
        items.append(":".join("" if part is None else str(part) for part in parts))
    numbers = np.arange(model.values.size).reshape(model.values.shape)
    found = ts.array(numbers)[ts.d[:].translate_to[model.origin]][tuple(index)]
    labels = tuple(name for name, at in zip(model.labels, index, strict=True) if type(at) is slice)
    values = model.values.ravel()[found.read().result(), ...]
    return "box=" + ",".join(items), Model(values, found.origin, labels, model.error)


def take_step(random, model):
    if not (model.values.ndim and model.values.size):
        return None
    axis, name = _random_axis(random, model)
    size = model.values.shape[axis]
    indices = random.integers(-size, size, random.integers(1, 9)).tolist()
    result = _along(model, axis, np.take(model.values, indices, axis))
    return "take=" + ",".join([name, *map(str, indices)]), result


def transpose_step(random, model):
    order = random.permutation(model.values.ndim).tolist()
    origin, labels = (tuple(each[axis] for axis in order) for each in (model.origin, model.labels))
    names = [_name_of(random, model, axis) for axis in order]
    result = Model(model.values.transpose(order), origin, labels, model.error)
    return "transpose=" + ",".join(names), result


def broadcast_step(random, model):
    if model.values.ndim > 4 or model.values.size > 300:
        return None
    old = model.values.shape
    shape = [int(random.integers(1, 5)) if size == 1 else size for size in old]
    origin = tuple(low * (a == b) for low, a, b in zip(model.origin, old, shape, strict=True))
    new = random.integers(1, 4, random.integers(not old, 3)).tolist()
    values = np.broadcast_to(model.values, new + shape)
    result = Model(values, (0,) * len(new) + origin, ("",) * len(new) + model.labels, model.error)
    return "broadcast=" + ",".join(map(str, values.shape)), result


def shard_step(random, model):
    if not model.values.ndim:
        return None
    (axis, name), parts = _random_axis(random, model), int(random.integers(1, 5))
    part = int(random.integers(parts))
    result = _along(model, axis, np.array_split(model.values, parts, axis)[part])
    return f"shard={part},{parts}" + (f",{name}" if axis else ""), result


def window_step(random, model):
    if model.error or kind(model.values.dtype) not in "bif":
        return None
    low, high = pick(random, [(0, 255), (-100, 100.5), (4, -3), (0, 1), (-1e19, 2e19)])
    levels = [(float(v) - low) / (high - low) * 255 for v in plain(model.values).ravel().tolist()]
    levels = [0 if math.isnan(level) else round(min(max(level, 0), 255)) for level in levels]
    values = np.array(levels, "uint8").reshape(model.values.shape)
    return f"window={low},{high}", replace(model, values=values)


INDEX_STEPS = [
    *[slice_step, label_step, box_step, take_step, take_step],
    *[transpose_step, broadcast_step, shard_step],
]
STEPS = [*INDEX_STEPS, window_step, *[cast_step] * 2, *[downsample_step] * 4]


def random_chain(random, model, longest=5, steps=STEPS):
    names = []
    for _ in range(random.integers(1, longest + 1)):
        if step := pick(random, steps)(random, model):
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
