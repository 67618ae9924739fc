"""From what follows `--from` to its rows."""

import os
import re
from contextlib import suppress
from functools import partial

from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.sources import splits, tables
from arrayfs.core.api.datasets.sources.files import SourceFile, SourceFolder, suffix_of
from arrayfs.core.api.datasets.sources.media import MediaFolder, is_media, is_metadata
from arrayfs.core.api.datasets.sources.records import open_records
from arrayfs.core.api.datasets.sources.source import TEXT_OPTIONS, Reading, Source, some
from arrayfs.core.api.records.reader import NotRecords, find_records
from arrayfs.core.base.errors import BadRequest, CannotList, NotFound
from arrayfs.core.model.records.records import Records
from arrayfs.core.stores.sources import local_path, scheme_of, split_location

_VERSIONED = re.compile(r"(.*[^/@])/?@([\w.-]+)")


def open_source(location: str, reading: Reading) -> Source:
    """Blocks. It never runs code: that is for `handler.open_handler`."""
    try:
        return _open(location, reading)
    except NotFound:
        if scheme_of(location) == "hf" or not (found := _VERSIONED.fullmatch(location)):
            raise
    return _open(f"{found[1]}@/version={found[2]}", reading)


def _open(location: str, reading: Reading) -> Source:
    source, names = split_location(location)
    path = "/".join(names)
    is_view = bool(names) and names[0].endswith("@")
    if (local := local_path(location)) is not None:
        if is_view and os.path.exists(f"{source}/{names[0]}/info.json"):
            with suppress(NotRecords, NotFound):  # In a mount, where it would pass for a folder.
                inside = [names[0].removesuffix("@"), *names[1:]]
                return open_records(_records(source, inside, reading), reading)
        is_view = is_view and not os.path.exists(local)
        if not is_view and not os.path.exists(local):
            raise NotFound(f"{local}: no such file or folder")
        if not (is_view or os.path.isdir(local) or os.path.isfile(local)):
            raise BadRequest(f"{local}: a pipe or a device cannot be read twice; save it to a file")
    if is_view:
        return open_records(_records(source, names, reading), reading)
    above = SourceFolder(source, "", reading.access)
    if path and not location.endswith("/") and above.is_file(path):
        return _open_file(SourceFile(above, path), source, reading)
    return _open_folder(SourceFolder(source, path, reading.access), source, names, reading)


def _records(source: str, names: list[str], reading: Reading) -> Records:
    runtime = blocking.runtime()
    return runtime.run(partial(find_records, runtime, source, names, reading.access))


def _open_file(file: SourceFile, source: str, reading: Reading) -> Source:
    if is_media(file.path):
        raise BadRequest(f"{file.name}: a single file of media; name its folder")
    if (format := tables.format_named(file.path)) is None:
        with suppress(NotRecords):
            return open_records(_records(source, [file.path], reading), reading)
        format = tables.format_found(file, reading)
    is_json, is_csv = format in ("json", "jsonl"), format in ("csv", "tsv")
    allowed = ["encoding", "select"] * is_json
    allowed += ["encoding", "delimiter", "quotes", "header_line"] * is_csv
    reading.options.allow_only(f"a {format} file", "key", "types", "decimal", *allowed)
    rows = ((None, row) for row in tables.table_rows(file, format, reading))
    return Source(tables.keyed(rows, reading), tables.count_rows(file, format), reading)


def _open_folder(root: SourceFolder, source: str, names: list[str], reading: Reading) -> Source:
    try:
        paths = root.walk()
    except CannotList:
        with suppress(NotRecords):
            return open_records(_records(source, names, reading), reading)
        raise
    if not paths:
        raise NotFound(f"{root.locate()}: there are no files in it")
    others = [path for path in paths if not is_media(path)]
    media = len(paths) - len(others)
    others = [path for path in others if suffix_of(path) != "txt"]
    # Asking the formats costs a second listing, which a folder of nothing but media is spared.
    if not all(is_metadata(path) or splits.is_incidental(path) for path in others):
        with suppress(NotRecords):
            return open_records(_records(source, names, reading), reading)
    card = splits.read_card(root, paths, reading)
    options, has_metadata = reading.options, any(map(is_metadata, others))
    is_laid_out = scheme_of(source) == "hf" or "configs" in card or splits.is_saved(paths)
    is_laid_out = is_laid_out or (not has_metadata and splits.are_illustrated_tables(paths))
    if is_laid_out or options.split or options.subset or not (media or has_metadata):
        return splits.open_splits(root, paths, card, reading)
    options.allow_only("a folder of media", "link", "labels", "key", *TEXT_OPTIONS)
    folder = MediaFolder(root, paths, reading)
    if left_out := [key for key in folder.left_out if not splits.is_incidental(key)]:
        reading.warn(f"{root.locate()}: left out what is not media or a caption: {some(left_out)}")
    return Source(tables.keyed(folder.rows(folder.keys), reading), len(folder.keys), reading)
