"""Which attributes stay true under a view. The others are rewritten or left out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

# These place the stored grid in space, or have an item for each of its axes.
_OF_THE_GRID = {
    *("multiscales", "scales", "downsamplingFactors", "coordinateTransformations"),
    *("transform", "resolution", "pixelResolution", "voxel_size", "axes", "axis_names"),
    *("_ARRAY_DIMENSIONS", "dimension_units", "GeoTransform", "actual_range"),
    *("mesh", "skeletons"),
}
_OF_THE_GRID_IF_LISTS = {"units", "offset", "translate", "translation", "scale", "spacing"}
_CHANNEL_LABELS = ("c", "channel")


def without(attributes: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Since version 0.5, OME keeps its attributes one level down."""
    kept = {key: value for key, value in attributes.items() if key not in keys}
    if isinstance(nested := kept.get("ome"), dict):
        kept["ome"] = {key: value for key, value in nested.items() if key not in keys}
    return kept


def regridded(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For a view whose elements lie elsewhere. Its axes carry the labels and spacings."""
    lists = {key for key in _OF_THE_GRID_IF_LISTS if isinstance(attributes.get(key), list)}
    return without(attributes, _OF_THE_GRID | lists)


def channel_axis(labels: Sequence[str]) -> int | None:
    return next((n for n, label in enumerate(labels) if label.lower() in _CHANNEL_LABELS), None)


def with_channels(attributes: Mapping[str, Any], indices: Sequence[int] | None) -> dict[str, Any]:
    """Keep the display settings of the channels at `indices`, or of all if that is None."""
    kept = dict(attributes)
    if isinstance(nested := kept.get("ome"), dict):
        kept["ome"] = with_channels(nested, indices)
    if not isinstance(omero := kept.pop("omero", None), dict):
        return kept
    omero = dict(omero)
    if isinstance(defaults := omero.get("rdefs"), dict):  # These two are indices of the old grid.
        omero["rdefs"] = without(defaults, ("defaultT", "defaultZ"))
    if indices is not None:
        channels = omero.get("channels")
        if not isinstance(channels, list) or any(at >= len(channels) for at in indices):
            return kept
        omero["channels"] = [channels[at] for at in indices]
    return kept | {"omero": omero}
