"""Labels and units of axes, from attributes. They are conventions: one that misfits is ignored."""

import dataclasses
import re
import sys
from collections.abc import Sequence
from typing import Any

from arrayfs.core.model.array import Axis

NANOMETRES = {"": 1, "nm": 1, "um": 1e3, "µm": 1e3, "μm": 1e3, "mm": 1e6, "m": 1e9}
NANOMETRES |= {"nanometer": 1, "micrometer": 1e3, "millimeter": 1e6, "meter": 1e9}
_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)?(.*)", re.DOTALL)


def per_axis(value: object, rank: int) -> list[Any]:
    """`value` if it has an item for each axis, and otherwise None for each."""
    return value if isinstance(value, list) and len(value) == rank else [None] * rank


def as_spacing(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if 0 < abs(value) <= sys.float_info.max else None


def scaled(spacings: object, factors: object, rank: int) -> list[float | None]:
    """Each spacing times its factor, if it has one."""
    return [
        as_spacing((as_spacing(spacing) or 0) * (as_spacing(factor) or 1))
        for spacing, factor in zip(per_axis(spacings, rank), per_axis(factors, rank), strict=True)
    ]


def annotate(
    axes: Sequence[Axis], labels: object = None, spacings: object = None, units: object = None
) -> list[Axis]:
    """`axes`, with whatever is usable of three lists that should have an item for each."""
    columns = (per_axis(value, len(axes)) for value in (labels, spacings, units))
    return [
        dataclasses.replace(
            axis,
            label=label if label and isinstance(label, str) else axis.label,
            spacing=as_spacing(spacing) or axis.spacing,
            unit=unit if unit and isinstance(unit, str) else axis.unit,
        )
        for axis, label, spacing, unit in zip(axes, *columns, strict=True)
    ]


def translated(axes: Sequence[Axis], translations: object) -> list[Axis]:
    """`axes`, each moved by its item of a list."""
    return [
        dataclasses.replace(axis, translation=axis.position + shift) if shift else axis
        for axis, shift in zip(
            axes, map(as_spacing, per_axis(translations, len(axes))), strict=True
        )
    ]


def with_quantities(axes: Sequence[Axis], quantities: object) -> list[Axis]:
    """TensorStore's `dimension_units`: for each axis `"4 nm"`, `[4, "nm"]`, a number or null."""
    pairs = [_split_quantity(quantity) for quantity in per_axis(quantities, len(axes))]
    return annotate(axes, None, [spacing for spacing, _ in pairs], [unit for _, unit in pairs])


def _split_quantity(quantity: object) -> tuple[object, object]:
    if isinstance(quantity, str) and (found := _QUANTITY.fullmatch(quantity.strip())):
        return float(found[1] or 1), found[2].strip()
    if isinstance(quantity, list) and len(quantity) == 2:
        return quantity[0], quantity[1]
    return quantity, None
