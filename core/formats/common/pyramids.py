"""Groups whose attributes declare a pyramid: OME-Zarr 0.1 to 0.5, and N5's conventions."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from arrayfs.core.base.errors import Damaged, brief
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.array import Array, Axis, declares_segmentation
from arrayfs.core.model.axes import annotate, per_axis, scaled, translated
from arrayfs.core.model.content import Content
from arrayfs.core.model.group import FolderGroup
from arrayfs.core.model.multiscale import MultiscaleGroup, Pyramid

OpenArray = Callable[[Folder], Awaitable[Array | None]]
Annotate = Callable[[int, Sequence[Axis]], Sequence[Axis]]


class _MissingLevel(Damaged):
    pass


async def open_pyramid(
    group: FolderGroup, keys: Sequence[str], open_array: OpenArray, annotate_level: Annotate
) -> Content:
    """Attributes get copied to groups that lack the levels. Such a group stays a group."""

    async def open_level(number: int) -> tuple[Array, Sequence[Axis]]:
        array = await open_array(group.folder.child(keys[number]))
        if array is None:
            raise _MissingLevel(f"{group.name}: the level {brief(keys[number])} is missing")
        array.is_segmentation |= declares_segmentation(group.attributes)
        if array.missing == 0:  # In an image this fill value is the background, not a gap.
            array.missing = None
        return array, annotate_level(number, array.axes)

    try:
        return MultiscaleGroup(group, await Pyramid(keys, open_level).level(0))
    except _MissingLevel:
        return group


async def open_multiscales(
    group: FolderGroup, open_array: OpenArray, reverse: bool = False
) -> Content:
    """The first of the group's `multiscales`, if any. N5 has its axes in `reverse` order."""
    ome = group.attributes.get("ome")
    holder = ome if isinstance(ome, dict) and "multiscales" in ome else group.attributes
    image = next(iter(_objects(holder.get("multiscales"))), {})
    datasets = _objects(image.get("datasets"))
    keys = [dataset["path"] for dataset in datasets if isinstance(dataset.get("path"), str)]
    if not keys or len(keys) != len(datasets):
        return group
    order = slice(None, None, -1 if reverse else 1)

    def annotate_level(number: int, axes: Sequence[Axis]) -> Sequence[Axis]:
        return _annotate(axes[order], image, datasets[number])[order]

    return await open_pyramid(group, keys, open_array, annotate_level)


def _annotate(
    axes: Sequence[Axis], image: Mapping[str, Any], dataset: Mapping[str, Any]
) -> Sequence[Axis]:
    rank = len(axes)
    # Before 0.4 an axis is only a name, and before 0.3 there are always these five.
    stated = per_axis(image.get("axes", list("tczyx")), rank)
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in stated]
    spacings = [
        spacing if axis.get("unit") or axis.get("type") in ("space", "time") else None
        for axis, spacing in zip(
            described, scaled(_step(dataset, "scale"), _step(image, "scale"), rank), strict=True
        )
    ]
    labels, units = ([axis.get(key) for axis in described] for key in ("name", "unit"))
    # The image's own transformations apply after those of the level.
    shifts = scaled(_step(dataset, "translation"), _step(image, "scale"), rank)
    moved = translated(annotate(axes, labels, spacings, units), shifts)
    return translated(moved, _step(image, "translation"))


def _step(holder: Mapping[str, Any], kind: str) -> object:
    steps = _objects(holder.get("coordinateTransformations"))
    return next((step.get(kind) for step in steps if step.get("type") == kind), None)


def _objects(value: object) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(x, dict) for x in value) else []
