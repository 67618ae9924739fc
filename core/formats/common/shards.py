"""A folder of shards as one dataset: its files end to end, in name order."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from arrayfs.core.base.errors import CannotList, Changed
from arrayfs.core.formats.common.sniffing import every_entry, glance
from arrayfs.core.io.file import File
from arrayfs.core.io.folder import Folder
from arrayfs.core.model.records.dataset import Dataset
from arrayfs.core.model.records.records import Records

log = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(.*)-[0-9]+-of-([0-9]+)(.*)", re.DOTALL)
_NOT_DATA = re.compile(r"[._].*|.*\.tfevents\..*|.*\.(json|txt|md|csv|ya?ml)", re.DOTALL)


async def shard_names(folder: Folder, *, every: bool) -> list[str]:
    """The files that may be shards, in order: `every` one, or those among the first entries."""
    try:
        entries = await (every_entry if every else glance)(folder)
    except CannotList:
        return []
    return sorted(each.name for each in entries if each.info and not _NOT_DATA.fullmatch(each.name))


async def shard_file(folder: Folder, name: str) -> File:
    if file := await folder.file(name):
        return file
    raise Changed(f"{folder.locate(name)}: deleted while its folder was being opened")


def series_of(name: str) -> tuple[str, ...] | None:
    """What `NAME-00001-of-00008.SUFFIX` shares with the other shards of its series."""
    return found.groups() if (found := _NUMBERED.fullmatch(name)) else None


def warn_of_gaps(folder: Folder, dataset: Dataset, names: Sequence[str]) -> Records:
    for series, count in Counter(map(series_of, names)).items():
        if series and count < int(series[1]):
            warning = (
                f"{folder.locate(series[0])}: only {count} of {int(series[1])} shards are there"
            )
            dataset.warnings.append(warning)
            log.warning("%s", warning)
    return Records(dataset)
