"""A folder of TFRecord or bagz shards as one dataset: its files end to end, in name order."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from arrayfs.core.base.errors import CannotList, Changed
from arrayfs.core.base.tasks import gather
from arrayfs.core.formats.bag import dataset as lone_bag
from arrayfs.core.formats.common.listing import every_entry, glance
from arrayfs.core.formats.tfrecord import dataset as tfrecord
from arrayfs.core.io.catalog import Entry
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.content import Content, FolderFormat
from arrayfs.core.model.records.dataset import Dataset, Joined
from arrayfs.core.model.records.records import Records

log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(.*)-[0-9]+-of-([0-9]+)(.*)", re.DOTALL)
_BAG = re.compile(r"(?!limits\.).*(\.bagz|-[0-9]+-of-[0-9]+\.bag)", re.DOTALL)
_NOT_DATA = re.compile(r"[._].*|.*\.tfevents\..*|.*\.(json|txt|md|csv|ya?ml)", re.DOTALL)
_SNIFFED_FILES = 3


def _names(entries: Sequence[Entry]) -> list[str]:
    return sorted(each.name for each in entries if each.info and not _NOT_DATA.fullmatch(each.name))


async def _file(folder: Folder, name: str) -> File:
    if file := await folder.file(name):
        return file
    raise Changed(f"{folder.locate(name)}: deleted while its folder was being opened")


def _series(name: str) -> tuple[str, ...] | None:
    return found.groups() if (found := _NUMBERED.fullmatch(name)) else None


async def _open_bags(folder: Folder) -> tuple[Dataset, list[str]]:
    async def open_one(name: str) -> Dataset:
        return await lone_bag.open_bag(folder, name, await _file(folder, name))

    names = list(filter(_BAG.fullmatch, _names(await every_entry(folder))))
    return Joined(folder.locate(), await gather(open_one, names)), names


async def _is_tfrecord(folder: Folder, name: str) -> bool:
    return bool(tfrecord.NAME.fullmatch(name) or await tfrecord.sniff(await _file(folder, name)))


async def _open_tfrecords(folder: Folder) -> tuple[Dataset, list[str]]:
    names = _names(await every_entry(folder))
    verdicts = await gather(lambda name: _is_tfrecord(folder, name), names)
    known = {name for name, verdict in zip(names, verdicts, strict=True) if verdict}
    # A shard that is empty or damaged is known by its fellows.
    series = {_series(name) for name in known} - {None}
    names = [name for name in names if name in known or _series(name) in series]
    files = dict(zip(names, await gather(lambda name: _file(folder, name), names), strict=True))
    return await tfrecord.open_tfrecords(folder, folder.locate(), files), names


async def open_shard_files(folder: Folder) -> Content | None:
    try:
        first = _names(await glance(folder))
    except CannotList:
        return None
    first.sort(key=lambda name: (not tfrecord.NAME.fullmatch(name), not _series(name)))
    if any(map(_BAG.fullmatch, first)):
        dataset, names = await _open_bags(folder)
    elif any(await gather(lambda name: _is_tfrecord(folder, name), first[:_SNIFFED_FILES])):
        dataset, names = await _open_tfrecords(folder)
    else:
        return None
    for series, count in Counter(map(_series, names)).items():
        if series and count < int(series[1]):
            warning = (
                f"{folder.locate(series[0])}: only {count} of {int(series[1])} shards are there"
            )
            dataset.warnings.append(warning)
            log.warning("%s", warning)
    return Records(dataset)


SHARD_FILES = FolderFormat(open_shard_files, ())
