"""`NAME.view.json`: a path to a view, or several arrays stacked or concatenated.

A saved view may name others. Each is opened anew wherever it is named, and all that one opens
count against one limit, so that no small file can stand for unbounded work.
"""

import difflib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from arrayfs.core.base import limits
from arrayfs.core.base.errors import (
    BadRequest,
    Damaged,
    Denied,
    NotFound,
    TooLarge,
    UnknownFormat,
    brief,
)
from arrayfs.core.base.limits import human_size
from arrayfs.core.base.tasks import gather
from arrayfs.core.codecs.metadata import expect, parse_json
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array
from arrayfs.core.model.content import Content
from arrayfs.core.namespace.nodes import Allowance, Directory, Resolution
from arrayfs.core.namespace.resolver import item_of, resolve
from arrayfs.core.namespace.wildcards import components, expand
from arrayfs.core.runtime.context import FOREGROUND
from arrayfs.core.views.alignment import (
    aligned,
    check_same_grid,
    coordinate_values,
    in_same_order,
    labelled_coordinate,
    stored_array,
)
from arrayfs.core.views.arguments import parse_axis
from arrayfs.core.views.joined import Concatenated, stack

SUFFIX = ".view.json"
_FORMAT = "view"
_VERSION = 1
_OPTIONS = {"path": (), "stack": ("axis", "label"), "concatenate": ("axis",)}
_WHOLE = re.compile(r"(-?[0-9]{1,9})(\.0)?")
_ALWAYS = ("version", "description")


async def open_saved_view(
    directory: Directory, folder: Folder, name: str, file: File, outer: Resolution | None
) -> Content:
    """`directory` is the node of `folder`, from which its paths start."""
    location, outer = folder.locate(name), outer or Resolution(0)
    since, chain = folder.trusted_since(name, FOREGROUND), (*outer.saved_views, location)

    async def open_path(path: str) -> Content:
        found = item_of(
            await resolve(directory, components(path), Resolution(since, chain, outer.allowance))
        )
        if not (isinstance(found, Content) and found.kind):
            raise Damaged(f"the path {brief(path)} must end at a folder that has an info.json")
        return found

    try:
        if location in outer.saved_views:
            raise Damaged("it is part of a cycle of saved views")
        if len(chain) > limits.SAVED_VIEW_NESTING:
            raise TooLarge(f"saved views are nested past the limit of {limits.SAVED_VIEW_NESTING}")
        if file.size > limits.SAVED_VIEW_BYTES:
            raise TooLarge(f"it is over the limit of {human_size(limits.SAVED_VIEW_BYTES)}")
        parse = partial(parse_json, await file.read(0, file.size))
        document = await folder.engine.compute(parse, file.size)
        given = {key: value for key, value in document.items() if value is not None}
        content = await _build(folder, name, given, outer.allowance, open_path)
        if isinstance(content, Array) and content.depth > 2 * limits.VIEW_DEPTH:
            raise TooLarge(f"more views in a row than the limit of {limits.VIEW_DEPTH}")
        return content
    except (BadRequest, Damaged, NotFound) as error:  # The fault is the file's, not the caller's.
        raise Damaged(f"{location}: {error}") from error
    except TooLarge as error:
        raise TooLarge(f"{location}: {error}") from error


async def _build(
    folder: Folder,
    name: str,
    document: dict[str, Any],
    allowance: Allowance,
    open_path: Callable[[str], Awaitable[Content]],
) -> Content:
    operation = _operation(document)
    if operation == "path":
        allowance.spend(paths=1)
        content = await open_path(path := expect(document["path"], str, "path"))
        # A join must find the coordinates beside the array, rather than beside this file.
        if isinstance(content, Array) and not (stored := stored_array(content)).find_coordinate:
            stored.find_coordinate = partial(_find_sibling, open_path, _group_of(path))
        return content
    given, paths = document[operation], []
    for item in [given] if isinstance(given, str) else expect(given, list, operation):
        paths += await expand(folder, expect(item, str, "each path"), name, allowance)
    if not paths:
        raise Damaged(f"{operation} names no arrays")

    async def open_part(path: str) -> Array:
        if not isinstance(part := await open_path(path), Array):
            raise Damaged(f"{brief(path)} is a {part.kind}, not an array")
        return part

    # Alone at first: if it is one of a cycle or of too many, so may all the others be.
    parts = [await open_part(paths[0]), *await gather(open_part, paths[1:])]
    parts = in_same_order(parts)
    axis, location, joined = document.get("axis", 0), folder.locate(name), None
    if operation == "concatenate":
        joined = parse_axis(axis if isinstance(axis, str) else str(_whole(axis, "axis")), parts[0])
    if len({len(part.shape) for part in parts}) == 1:  # The join itself refuses other shapes.
        check_same_grid(parts, joined)
        parts = await _align_coordinates(parts, paths, joined, open_path)
    result: Array
    if joined is not None:
        result = Concatenated(location, _FORMAT, parts, joined)
    else:
        rank, axis = len(parts[0].shape) + 1, _whole(axis, "axis")
        if not -rank <= axis < rank:
            raise Damaged(f"there is no axis {brief(axis)} in a stack of {rank} axes")
        label = expect(document.get("label", ""), str, "label")
        result = stack(location, _FORMAT, parts, axis % rank, label)
    # A join of joins compares these. That of the joined axis is too short, and so is ignored.
    find = partial(_find_sibling, open_path, _group_of(paths[0]))
    result.find_coordinate = partial(labelled_coordinate, parts[0], find)
    return result


async def _find_sibling(
    open_path: Callable[[str], Awaitable[Content]], group: str, label: str
) -> Array | None:
    if "/" in label or "=" in label or label in (".", ".."):
        return None
    try:
        found = await open_path(f"{group}/{label}".lstrip("/"))
    except (NotFound, UnknownFormat, Denied):  # Without a right to list, absent is Denied.
        return None
    return found if isinstance(found, Array) else None


async def _align_coordinates(
    parts: list[Array],
    paths: list[str],
    joined: int | None,
    open_path: Callable[[str], Awaitable[Content]],
) -> list[Array]:
    """Compare the coordinate variables that lie beside the parts, on all but the joined axis."""
    groups = [_group_of(path) for path in paths]
    places = {
        part.name.rpartition("/")[0] if stored_array(part).find_coordinate else (group,)
        for part, group in zip(parts, groups, strict=True)
    }
    # Members of one group share their coordinates, so whoever crops them has chosen the places.
    if all(part.format != _FORMAT for part in parts) and (
        len(places) == 1 or len({part.name for part in parts}) == 1
    ):
        return parts

    async def read(axis: int, number: int) -> NDArray[Any] | None:
        return await coordinate_values(
            parts[number], axis, partial(_find_sibling, open_path, groups[number])
        )

    for axis in set(range(len(parts[0].shape))) - {joined}:
        values = await gather(partial(read, axis), range(len(parts)))
        known = [(number, each) for number, each in enumerate(values) if each is not None]
        for number, ours in known[1:]:
            first, theirs = known[0]
            parts[number] = aligned(parts[number], axis, ours, parts[first], theirs)
    return parts


def _group_of(path: str) -> str:
    """The path of the folder that holds the stored array at which `path` ends."""
    names = components(path)
    entered = next((n for n, name in enumerate(names) if name.endswith("@")), len(names))
    while len(names) > entered + 1 and "=" in names[-1]:
        names.pop()
    return "/".join(names[:-1])


def _whole(value: object, what: str) -> int:
    """People also write 1.0 and "1"."""
    if isinstance(value, str | float) and (found := _WHOLE.fullmatch(str(value))):
        return int(found[1])
    return expect(value, int, what)


def _operation(document: dict[str, Any]) -> str:
    if (version := _whole(document.get("version", _VERSION), "version")) != _VERSION:
        raise Damaged(f"its version is {brief(version)}, and this arrayfs reads only {_VERSION}")
    operations = [key for key in _OPTIONS if key in document]
    known = [*_ALWAYS, *_OPTIONS, *_OPTIONS[operations[0] if operations else "stack"]]
    for key in document:
        if key not in known:
            close = difflib.get_close_matches(key[:80].lower(), known, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise Damaged(f"the key {brief(key)} means nothing here{hint}")
    if len(operations) != 1:
        raise Damaged("it must have exactly one of the keys path, stack and concatenate")
    return operations[0]
