"""Parsing what follows the `=` of a view."""

import re
from urllib.parse import unquote

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.array import Array

_INTEGER = re.compile(r"[+-]?[0-9]{1,255}")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def split_arguments(arguments: str) -> list[str]:
    items = [item.strip() for item in arguments.split(",")]
    if len(items) > 1 and not items[-1]:
        items.pop()  # As after the last item of a tuple.
    return items


def parse_integer(text: str, what: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise BadRequest(f"{what} must be a whole number, not {brief(text)}")
    return int(text)


def parse_number(text: str, what: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise BadRequest(f"{what} must be a number, not {brief(text)}")
    return float(text)


def parse_slice(item: str) -> slice:
    parts = [part.strip() for part in item.split(":")]
    if len(parts) > 3:
        raise BadRequest(f"{brief(item)} has more parts than start:stop:step")
    bounds = [None if part in ("", "None") else parse_integer(part, "a bound") for part in parts]
    if bounds[2:] == [0]:
        raise BadRequest("a step cannot be 0")
    return slice(*bounds)


def parse_index(text: str, array: Array, axis: int) -> int:
    """An index of `axis`, which may be counted from the end."""
    index, size = parse_integer(text, "an index"), array.shape[axis]
    if not -size <= index < size:
        raise BadRequest(f"index {index} is out of bounds for axis {axis} of size {size}")
    return index % size


def parse_axis(text: str, array: Array) -> int:
    """An axis by its position, which may be counted from the end, or by its label."""
    rank, labels = len(array.axes), [axis.label for axis in array.axes]
    if _INTEGER.fullmatch(text):
        if not -rank <= int(text) < rank:
            raise BadRequest(f"there is no axis {text} in an array of {rank} axes")
        return int(text) % rank
    label = text if text in labels else unquote(text)
    if not label or label not in labels:
        known = f"the labels are {brief(labels)}" if any(labels) else "the array has no labels"
        raise BadRequest(f"no axis is labelled {brief(label)}; {known}")
    if labels.count(label) > 1:
        raise BadRequest(f"several axes are labelled {brief(label)}; give a position")
    return labels.index(label)
