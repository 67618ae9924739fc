"""Splits such as train and test: how names tell them, and a dataset that has several."""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from arrayfs.core.base.errors import BadRequest, brief
from arrayfs.core.model.content import Verb
from arrayfs.core.model.records.choices import Choice
from arrayfs.core.model.records.records import Records

ALL = "all"
_SPLIT_OF_WORD = {
    word: split
    for split, words in {
        "train": "train training",
        "validation": "validation valid dev val",
        "test": "test testing eval evaluation",
    }.items()
    for word in words.split()
}
SPLIT_WORD = re.compile(
    rf"(?<![^-._ 0-9/])(?:{'|'.join(_SPLIT_OF_WORD)})(?![^-._ 0-9/])", re.IGNORECASE | re.ASCII
)
# Hugging Face and TensorFlow Datasets keep a place in a shard's name for any split.
_STATED = re.compile(
    r"data/(\w+?)-[0-9]{5}-of-[0-9]{5}.*\..*|\w+-([a-zA-Z]\w*)\.\w+-[0-9]{5}-of-[0-9]{5}"
)


def named_splits(paths: Sequence[str]) -> dict[str, list[str]]:
    """The paths of each split, as shards, or else folders, or else file names tell it.

    A path that tells none is left out.
    """
    splits: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        if found := _STATED.fullmatch(path):
            splits[found[1] or found[2]].append(path)
    for by_folder in True, False:
        if splits:
            break
        told = [_splits_in(path.rpartition("/")[0] if by_folder else path) for path in paths]
        # A word that every path has, as `dev` in `dev_set-train` and `dev_set-test`, parts nothing.
        shared = set(_SPLIT_OF_WORD.values()).intersection(*filter(None, told))
        for path, names in zip(paths, told, strict=True):
            if names:
                splits[min(names, key=shared.__contains__)].append(path)
    return dict(splits)


def _splits_in(name: str) -> list[str]:
    return [_SPLIT_OF_WORD[word.lower()] for word in SPLIT_WORD.findall(name)]


def find_split(wanted: str, splits: Collection[str]) -> str:
    """The one of `splits` that `wanted` names, also by another usual word, such as `val`."""
    for name in wanted, _SPLIT_OF_WORD.get(wanted.lower()):
        if name and name in splits:
            return name
    known = ", ".join(map(brief, list(splits)[:20])) or "none"
    raise BadRequest(f"no split {brief(wanted)}; it has {known}")


class Splits(Choice):
    word = "split"
    problem = f"it has several splits, which only split={ALL} joins (in a build, use --split)"

    def __init__(
        self,
        name: str,
        format: str,
        shards: Mapping[str, Sequence[str]],
        join: Callable[[Sequence[str]], Awaitable[Records]],
    ) -> None:
        """`join` opens shards by their names. It is called only for the split that is chosen."""
        super().__init__(name, format, {split: partial(join, shards[split]) for split in shards})
        self._open_all = partial(join, sorted(each for part in shards.values() for each in part))

    async def choose(self, option: str) -> Records:
        if option == ALL:
            return await self._open_all()
        return await super().choose(find_split(option, self.options))


async def choose_split(content: Splits | Records, name: str) -> Records:
    if isinstance(content, Splits):
        return await content.choose(name)
    if name != ALL:
        find_split(name, content.dataset.splits)
    return content


SPLIT_VERBS = [
    Verb[Any](Splits.word, kind, "split=NAME", choose_split) for kind in (Splits, Records)
]
