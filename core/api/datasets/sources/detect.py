"""Finds out what kind of source `--from` names, and opens it."""

import os
import re
from contextlib import suppress
from functools import partial

from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.sources import splits, tables
from arrayfs.core.api.datasets.sources.arrow import count_parquet_rows
from arrayfs.core.api.datasets.sources.files import SourceFile, SourceFolder, suffix_of
from arrayfs.core.api.datasets.sources.media import MediaFolder, is_media, is_metadata
from arrayfs.core.api.datasets.sources.records import open_records
from arrayfs.core.api.datasets.sources.source import TEXT_OPTIONS, ReadState, RowSource, brief_list
from arrayfs.core.api.records.reader import NotRecords, find_records
from arrayfs.core.base.errors import BadRequest, CannotList, NotFound
from arrayfs.core.model.records.records import Records
from arrayfs.core.model.records.splits import ALL
from arrayfs.core.stores.sources import local_path, scheme_of, split_location

_VERSIONED = re.compile(r"(.*[^/@])/?@([\w.-]+)")


def open_source(location: str, state: ReadState) -> RowSource:
    """Blocks. It never runs the user's code; only `handler.open_handler` does."""
    try:
        return _open(location, state)
    except NotFound:
        if scheme_of(location) == "hf" or not (found := _VERSIONED.fullmatch(location)):
            raise
    return _open(f"{found[1]}@/version={found[2]}", state)


def _open(location: str, state: ReadState) -> RowSource:
    source, names = split_location(location)
    path = "/".join(names)
    is_view = bool(names) and names[0].endswith("@")
    if (local := local_path(location)) is not None:
        if is_view and os.path.exists(f"{source}/{names[0]}/info.json"):
            with suppress(NotRecords, NotFound):  # In a mount, a view looks like a folder.
                inside = [names[0].removesuffix("@"), *names[1:]]
                return open_records(_records(source, inside, state), state)
        is_view = is_view and not os.path.exists(local)
        if not is_view and not os.path.exists(local):
            raise NotFound(f"{local}: no such file or folder")
        if not (is_view or os.path.isdir(local) or os.path.isfile(local)):
            raise BadRequest(f"{local}: a pipe or a device cannot be read twice; save it to a file")
    if is_view:
        return open_records(_records(source, names, state), state)
    above = SourceFolder(source, "", state.access)
    if path and not location.endswith("/") and above.is_file(path):
        return _open_file(SourceFile(above, path), source, state)
    return _open_folder(SourceFolder(source, path, state.access), source, names, state)


def _records(source: str, names: list[str], state: ReadState) -> Records:
    runtime = blocking.runtime()
    split = state.options.split
    return runtime.run(partial(find_records, runtime, source, names, state.access, split))


def _open_file(file: SourceFile, source: str, state: ReadState) -> RowSource:
    if is_media(file.path):
        raise BadRequest(f"{file.name}: a single file of media; name its folder")
    if (format := tables.format_by_name(file.path)) is None:
        with suppress(NotRecords):
            return open_records(_records(source, [file.path], state), state)
        format = tables.sniff_format(file, state)
    is_json, is_csv = format in ("json", "jsonl"), format in ("csv", "tsv")
    allowed = ["encoding", "select"] * is_json
    allowed += ["encoding", "delimiter", "quotes", "header", "header_line"] * is_csv
    state.options.allow_only(f"a {format} file", "key", "types", "decimal", *allowed)
    rows = ((None, row) for row in tables.table_rows(file, format, state))
    total = count_parquet_rows(file) if format == "parquet" else None
    return RowSource(tables.keyed(rows, state), total, state)


def _open_folder(root: SourceFolder, source: str, names: list[str], state: ReadState) -> RowSource:
    try:
        paths = root.walk()
    except CannotList:
        with suppress(NotRecords):
            return open_records(_records(source, names, state), state)
        raise
    if not paths:
        raise NotFound(f"{root.locate()}: there are no files in it")
    others = [path for path in paths if not is_media(path)]
    media = len(paths) - len(others)
    others = [path for path in others if suffix_of(path) != "txt"]
    # Probing for a record format lists the folder again, so skip it if there is only media.
    if not all(is_metadata(path) or splits.is_auxiliary(path) for path in others):
        with suppress(NotRecords):
            return open_records(_records(source, names, state), state)
    card = splits.read_card(root, paths, state)
    options, has_metadata = state.options, any(map(is_metadata, others))
    is_laid_out = scheme_of(source) == "hf" or "configs" in card or splits.is_saved(paths)
    is_laid_out = is_laid_out or (not has_metadata and splits.are_illustrated_tables(paths))
    is_one_split = options.split not in (None, ALL)
    if is_laid_out or is_one_split or options.subset or not (media or has_metadata):
        return splits.open_splits(root, paths, card, state)
    options.allow_only("a folder of media", "link", "labels", "key", "split", *TEXT_OPTIONS)
    folder = MediaFolder(root, paths, state)
    if options.split is None:
        splits.refuse_split_media(root, folder.keys)
    if left_out := [key for key in folder.left_out if not splits.is_auxiliary(key)]:
        state.warn(
            f"{root.locate()}: left out what is not media or a caption: {brief_list(left_out)}"
        )
    return RowSource(tables.keyed(folder.rows(folder.keys), state), len(folder.keys), state)
