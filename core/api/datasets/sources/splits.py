"""A dataset laid out as Hugging Face does it: which files make which split of which subset.

`configs` in the README's card says so, or `save_to_disk` does, or else the names of the files.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from arrayfs.core.api.datasets.sources.features import card_features
from arrayfs.core.api.datasets.sources.files import SourceFile, SourceFolder
from arrayfs.core.api.datasets.sources.media import MediaFolder, is_media, is_metadata
from arrayfs.core.api.datasets.sources.source import TEXT_OPTIONS, ReadState, RowSource, brief_list
from arrayfs.core.api.datasets.sources.tables import format_by_name, keyed, table_rows
from arrayfs.core.api.datasets.sources.text import plain_text
from arrayfs.core.base.errors import BadRequest, Damaged, brief
from arrayfs.core.datasets.values import KeyedRow
from arrayfs.core.formats.common.shards import refuse_gaps
from arrayfs.core.model.records.splits import ALL, SPLIT_WORD, find_split, named_splits

_CARD = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_NOT_DATA |= {"config.json", "readme.md", "license", "license.txt", "license.md", "dataset.yaml"}
_DEFAULT = "default"
_KEY_DIGITS = 9


@dataclass
class _Subset:
    name: str
    splits: dict[str, list[str]]
    features: Any = None
    left_out: list[str] = field(default_factory=list)


def is_auxiliary(path: str) -> bool:
    return path.rpartition("/")[2].lower() in _NOT_DATA


def is_saved(paths: Sequence[str]) -> bool:
    """Whether Hugging Face's `save_to_disk` wrote these files."""
    return "dataset_dict.json" in paths or ("state.json" in paths and "dataset_info.json" in paths)


def are_illustrated_tables(paths: Sequence[str]) -> bool:
    """Whether the data is tables such as `train.csv`, and the media only plots beside them."""
    media = list(filter(is_media, paths))
    stems = {path.rpartition(".")[0] for path in media}
    tables = [
        path
        for path in paths
        if format_by_name(path)
        and path.rpartition(".")[0] not in stems
        and SPLIT_WORD.search(path.rpartition("/")[2])
    ]
    return len(tables) >= len(media)


def read_card(root: SourceFolder, paths: Sequence[str], state: ReadState) -> dict[str, Any]:
    if "README.md" not in paths:
        return {}
    data = root.read("README.md")
    if not data.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"---"):
        return {}
    name = root.locate("README.md")
    found = _CARD.match(plain_text(data, name, None, state.warn))
    try:
        card = yaml.load(found[1], yaml.BaseLoader) if found else None  # Scalars stay text.
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "it cannot be parsed"
        raise Damaged(f"{name}, line {mark.line + 2 if mark else 1}: bad card: {cause}") from error
    return card if isinstance(card, dict) else {}


def refuse_split_media(root: SourceFolder, paths: Sequence[str]) -> None:
    """A few pictures that happen to be called `train` and `test` make no splits."""
    splits = named_splits(paths)
    if 2 * sum(map(len, splits.values())) > len(paths):
        _refuse_several(root, splits)


def _refuse_several(root: SourceFolder, splits: Collection[str]) -> None:
    if len(splits) > 1:
        raise BadRequest(
            f"{root.locate()}: it has the splits {brief_list(list(splits), 20)}; choose one with "
            f"--split, or join them with --split {ALL}"
        )


def open_splits(
    root: SourceFolder, paths: list[str], card: dict[str, Any], state: ReadState
) -> RowSource:
    subset = _subset(root, sorted(paths), card, state)
    splits, wanted = subset.splits, state.options.split
    if wanted is None:
        _refuse_several(root, splits)
    elif wanted != ALL:
        try:
            wanted = find_split(wanted, splits)
        except BadRequest as error:
            raise BadRequest(f"{root.locate()}: {error}") from error
        splits = {wanted: splits[wanted]}
    files = [path for each in splits.values() for path in each]
    if not any(format_by_name(path) or is_media(path) or is_metadata(path) for path in files):
        there = f", only {brief_list(files)}" if files else ""
        script = " (a loading script is never run)" * any(path.endswith(".py") for path in paths)
        raise BadRequest(f"{root.locate()}: no media, Parquet, JSON or CSV files{there}{script}")
    refuse_gaps(root.locate(), files, paths)  # A card may choose only some shards of a series.
    if subset.left_out:
        state.warn(f"{root.locate()}: left out what is in no split: {brief_list(subset.left_out)}")
    if all(map(format_by_name, files)):
        state.options.allow_only("tables", "key", "subset", "split", *TEXT_OPTIONS)
        return RowSource(keyed(_table_rows(root, subset, splits, state), state), None, state)
    state.options.allow_only("media", "link", "labels", "key", "subset", "split", *TEXT_OPTIONS)
    return _media_source(root, paths, subset, splits, state)


def _table_rows(
    root: SourceFolder, subset: _Subset, splits: dict[str, list[str]], state: ReadState
) -> Generator[KeyedRow]:
    for split, paths in splits.items():
        prefix = f"{split}/" if subset.name == _DEFAULT else f"{subset.name}/{split}/"
        number = 0
        for path in paths:
            file = SourceFile(root, path)
            for row in table_rows(file, format_by_name(path) or "", state, subset.features):
                row.setdefault("_hf_subset", subset.name)
                row.setdefault("_hf_split", split)
                yield f"{prefix}{number:0{_KEY_DIGITS}}", row
                number += 1


def _media_source(
    root: SourceFolder,
    paths: list[str],
    subset: _Subset,
    splits: dict[str, list[str]],
    state: ReadState,
) -> RowSource:
    folder = MediaFolder(root, paths, state)
    split_of = {path: split for split, each in splits.items() for path in each}
    keys = [key for key in folder.keys if folder.paths[key] in split_of]
    if unused := [key for key in folder.left_out if folder.paths[key] in split_of]:
        state.warn(f"{root.locate()}: left out what is not media: {brief_list(unused)}")

    def rows() -> Generator[KeyedRow]:
        for key, row in folder.rows(keys):
            origin = {"_hf_subset": subset.name, "_hf_split": split_of[folder.paths[str(key)]]}
            yield key, origin | dict(row)

    return RowSource(keyed(rows(), state), len(keys), state)


def _subset(
    root: SourceFolder, paths: list[str], card: dict[str, Any], state: ReadState
) -> _Subset:
    configs = {_name(each): each for each in _entries(card.get("configs"))} or {_DEFAULT: {}}
    marked = [name for name, each in configs.items() if each.get("default") in ("true", "True")]
    usual = marked or (list(configs) if len(configs) == 1 else configs.keys() & {_DEFAULT})
    name = state.options.subset or next(iter(usual), None)
    if name is None or name not in configs:
        problem = f"no subset {brief(name)}" if name else "choose a subset with --subset"
        raise BadRequest(f"{root.locate()}: {problem}; it has {brief_list(list(configs), 50)}")
    if len(configs) > 1 and not state.options.subset:
        others = brief_list([each for each in configs if each != name])
        state.warn(f"{root.locate()}: took the subset {name!r}; --subset may name {others}")
    infos = [each for each in _entries(card.get("dataset_info")) if _name(each) == name]
    features = card_features(infos[0].get("features")) if infos else None
    if is_saved(paths):
        saved = defaultdict(list)
        for path in paths:
            folder, _, leaf = path.rpartition("/")
            if leaf.endswith(".arrow") and not leaf.startswith("cache-"):
                saved[folder or "train"].append(path)
        return _Subset(name, saved)
    folder = str(configs[name].get("data_dir") or "").removeprefix("./").strip("/")
    prefix = "" if folder in ("", ".") else folder + "/"
    inside = [path for path in paths if path.startswith(prefix) and not is_auxiliary(path)]
    if declared := configs[name].get("data_files"):
        return _Subset(name, _declared_splits(declared, prefix, inside, root), features)
    splits, left_out = _named_splits(prefix, inside)
    return _Subset(name, splits, features, left_out)


def _entries(value: Any) -> list[dict[str, Any]]:
    return [each for each in _listed(value) if isinstance(each, dict)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _name(config: dict[str, Any]) -> str:
    return str(config.get("config_name") or _DEFAULT)


def _declared_splits(
    declared: Any, prefix: str, paths: list[str], root: SourceFolder
) -> dict[str, list[str]]:
    if isinstance(declared, dict) and "path" not in declared:
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in _listed(declared):
        entry = entry if isinstance(entry, dict) else {"path": entry}
        for pattern in _listed(entry.get("path")):
            parts = (prefix + str(pattern).removeprefix("./")).split("/")
            if not (found := [path for path in paths if _matches(path.split("/"), parts)]):
                card = root.locate("README.md")
                raise Damaged(f"{card}: no file matches {brief(pattern)}, from its data_files")
            splits[str(entry.get("split") or "train")] |= dict.fromkeys(found)
    return {split: list(found) for split, found in splits.items()}


def _matches(names: list[str], pattern: list[str]) -> bool:
    """Whether a path matches a glob pattern, in which only `**` crosses folders."""
    reached = {0}
    for part in pattern:
        if "**" in part and reached:
            reached = set(range(min(reached), len(names) + 1))
        if part != "**":
            fitting = (at for at in reached if at < len(names))
            reached = {at + 1 for at in fitting if fnmatch.fnmatchcase(names[at], part)}
    return len(names) in reached


def _named_splits(prefix: str, paths: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The splits, and the data that is in none. A picture in a README makes no media dataset."""
    tables = [path for path in paths if format_by_name(path) and not is_metadata(path)]
    media = list(filter(is_media, paths))
    is_packed = any(format_by_name(path) in ("parquet", "arrow") for path in tables)
    has_metadata = any(map(is_metadata, paths))
    is_tabular = not media or (not has_metadata and (is_packed or len(tables) >= len(media)))
    data = (tables or paths) if is_tabular else [path for path in paths if not is_metadata(path)]
    named = named_splits([path.removeprefix(prefix) for path in data])
    splits = {split: [prefix + path for path in each] for split, each in named.items()}
    splits = splits or {"train": data}
    taken = {path for each in splits.values() for path in each}
    return splits, [path for path in paths if path not in taken and not is_metadata(path)]
