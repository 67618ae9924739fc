"""The features by which Hugging Face's `datasets` says what a column's values mean.

They are written in two ways: as JSON in a Parquet or Arrow file, and as YAML in a dataset card.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from arrayfs.core.api.datasets.sources.files import SourceFile, suffix_of
from arrayfs.core.api.datasets.sources.source import ReadState
from arrayfs.core.base.errors import BadRequest, Damaged, NotFound, brief
from arrayfs.core.datasets.values import Media

_Convert: TypeAlias = Callable[[Any], Any]

_FILES = ("Image", "Audio", "Video", "Pdf", "Nifti")
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "wav": rb"RIFF....WAVE",
    "avi": rb"RIFF....AVI ",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM....\0\0\0\0",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "avif": rb"....ftypavi[fs]",
    "m4a": rb"....ftypM4A ",
    "mov": rb"....ftypqt  ",
    "mp4": rb"....ftyp(?:iso|mp4|avc|M4V|dash)",
    "webm": rb"\x1a\x45\xdf\xa3.{0,40}webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "pdf": rb"%PDF",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, start in _SIGNATURES.items()),
    re.DOTALL,
)


def is_mask(column: str) -> bool:
    return bool(re.search("mask|segmentation|^annotation$", column, re.IGNORECASE))


def media_type(path: str) -> str:
    suffix = suffix_of(path)
    return suffix if re.fullmatch("[a-z0-9]{1,16}", suffix) else "bin"


class Features:
    """Converts rows as their features declare. Values of unknown features stay as they are."""

    def __init__(self, declared: Any, file: SourceFile, state: ReadState) -> None:
        self._file, self._state = file, state
        self._convert = self._fields(declared) if isinstance(declared, dict) else None

    def apply(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._convert(row) if self._convert else row

    def _fields(self, features: dict[str, Any]) -> Callable[[Any], dict[str, Any]] | None:
        steps: list[tuple[str, str, _Convert]] = []
        for name, feature in features.items():
            leaf = _innermost(feature)
            if leaf.get("_type") == "ClassLabel" and isinstance(leaf.get("names"), list):
                if f"{name}_name" not in features:
                    steps.append((name, f"{name}_name", partial(_class_name, leaf["names"])))
            elif convert := self._leaf(name, leaf):
                steps.append((name, name, convert))

        def convert_fields(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert_fields, value))
            for name, target, convert in steps if isinstance(value, dict) else ():
                if name in value and (target == name or target not in value):
                    value[target] = None if value[name] is None else convert(value[name])
            return value

        return convert_fields if steps else None

    def _leaf(self, name: str, feature: dict[str, Any]) -> _Convert | None:
        kind = feature.get("_type")
        if not isinstance(kind, str):
            return self._fields(feature)
        if kind in _FILES:
            return partial(self._media, kind == "Image" and is_mask(name))
        if re.fullmatch("Array[2-5]D", kind):
            return partial(_array, int(kind[5]), feature.get("dtype"))
        return None

    def _media(self, mask: bool, value: Any) -> Any:
        if isinstance(value, list):
            return [self._media(mask, item) for item in value]
        parts = {"path": value} if isinstance(value, str) else value
        if not isinstance(parts, dict) or not parts.keys() <= {"bytes", "path"}:
            return value
        data, path = parts.get("bytes"), str(parts.get("path") or "")
        if data is None and not path:
            return None
        if not isinstance(data, bytes):
            try:
                data = self._file.root.read(self._file.resolve(path))
            except (BadRequest, NotFound) as error:
                raise Damaged(
                    f"{self._state.place}: it has only the name of the file {brief(path)}, "
                    f"not its bytes: {error}"
                ) from error
        found = _SIGNATURE.match(data)
        return Media(data, (found and found.lastgroup) or media_type(path), mask=mask)


def _innermost(feature: Any) -> dict[str, Any]:
    """The feature of the items of a list, however deeply it is nested."""
    if isinstance(feature, list) and feature:
        return _innermost(feature[0])
    if isinstance(feature, dict) and feature.get("_type") in ("Sequence", "List", "LargeList"):
        return _innermost(feature.get("feature"))
    return feature if isinstance(feature, dict) else {}


def _class_name(names: list[Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_class_name(names, item) for item in value]
    if value in names:
        return value
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def _array(rank: int, dtype: Any, value: Any) -> Any:
    try:
        array = np.array(value)
        if array.dtype.kind in "biuf" and array.ndim == rank:
            typed = array.astype(dtype)
            return typed if np.array_equal(typed, array, equal_nan=True) else value
    except (TypeError, ValueError):
        pass
    return value


def card_features(entry: Any, depth: int = 0) -> Any:
    """Converts a card's features, whose scalars are all text, to the form that files use."""
    if depth > 16:
        return {}
    if isinstance(entry, str):
        return {"_type": entry.capitalize()}
    if isinstance(entry, list):
        fields = (each for each in entry if isinstance(each, dict) and "name" in each)
        return {str(each["name"]): card_features(each, depth + 1) for each in fields}
    for word, inner in entry.items() if isinstance(entry, dict) else ():
        if word in ("dtype", "struct", "list", "large_list", "sequence"):
            return card_features(inner, depth + 1)
        if word == "class_label" and isinstance(inner, dict):
            names = inner.get("names")
            if isinstance(names, dict):
                names = [names.get(str(number)) for number in range(len(names))]
            return {"_type": "ClassLabel", "names": names}
        if word.capitalize() in _FILES:
            return {"_type": word.capitalize()}
    return {}
