"""What `arrayfs dataset ...` does. Each command has one result, shown as text or as JSON."""

import json
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, closing, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.editor import build
from arrayfs.core.api.datasets.locations import Location
from arrayfs.core.base.errors import BadRequest
from arrayfs.core.base.limits import MiB, human_size
from arrayfs.core.codecs.metadata import dump_json
from arrayfs.core.datasets import blobs, cells
from arrayfs.core.datasets.changeset import Commit
from arrayfs.core.datasets.copy import copy
from arrayfs.core.datasets.diff import diff
from arrayfs.core.datasets.documents import LATEST, VersionEntry
from arrayfs.core.datasets.gc import collect
from arrayfs.core.datasets.repository import Repository, Version, datasets_in
from arrayfs.core.model.records.values import jsonable
from arrayfs.core.runtime.budget import default_memory
from arrayfs.core.stores.sources import Access
from arrayfs.daemon import logs
from arrayfs.daemon.datasets import output
from arrayfs.daemon.settings import Settings, parse_settings, split_mount_options
from arrayfs.daemon.terminal import counted, table, warn

if TYPE_CHECKING:
    from arrayfs.daemon.datasets.build_plan import BuildPlan

T = TypeVar("T")

_CLEANUP_SECONDS = 30
_MEMORY = 256 * MiB  # Little is read twice, so a larger cache would only make the process larger.
_SIGNS = {"added": "+", "removed": "-", "changed": "~"}


def _access(given: Settings) -> Access:
    return Access(given.anonymous, given.endpoint, given.credentials, allow_links=given.allow_links)


def _summary(version: Version) -> dict[str, Any]:
    return {"dataset": version.folder.locate()} | version.summary()


def _names(versions: Iterable[VersionEntry]) -> list[str]:
    return [version.name for version in versions]


class Commands:
    def __init__(self, settings: Settings, as_json: bool) -> None:
        logs.log_warnings()
        os.environ.setdefault(blocking.MEMORY_VARIABLE, str(min(_MEMORY, default_memory())))
        self._as_json = as_json
        self._access = _access(settings)
        self._runtime = blocking.runtime()
        self._run = self._runtime.run

    def _run_with_cleanup(self, work: Callable[[], Awaitable[T]]) -> T:
        """After Ctrl-C, wait for `work` to give up its lease."""
        ended = threading.Event()

        async def watched() -> T:
            try:
                return await work()
            finally:
                ended.set()

        try:
            return self._run(watched)
        finally:
            ended.wait(_CLEANUP_SECONDS)

    def _show(self, document: object, lines: Iterable[str]) -> None:
        if self._as_json:
            sys.stdout.flush()
            sys.stdout.buffer.write(dump_json(document))
        else:
            for line in lines:
                output.say(line)
        sys.stdout.flush()

    def _find(self, text: str) -> tuple[Repository, str | None]:
        location = Location.parse(text, self._access)
        return location.repository(self._runtime), location.version

    def _whole(self, text: str, *, to_write: bool = False) -> Repository:
        location = Location.parse(text, self._access)
        if location.version:
            raise BadRequest(
                f"{text}: name a dataset here, not a version; if the @ is part of its name, end "
                "the name with another @"
            )
        return location.repository(self._runtime, to_write=to_write)

    def _version(self, text: str, access: Access | None = None) -> Version:
        location = Location.parse(text, access or self._access)
        repository = location.repository(self._runtime)
        return self._run(partial(repository.version, location.version or LATEST))

    def build(self, plan: "BuildPlan", force: bool) -> None:
        repository = self._whole(plan.dataset, to_write=True)
        commit = Commit(plan.message, plan.tags, force, plan.mode)
        # A function of the user's may print, which must not get into the JSON.
        with redirect_stdout(sys.stderr if self._as_json else sys.stdout):
            source = plan.open(self._access, warn)
            with closing(source.rows) as rows, output.meter() as meter:
                version = build(
                    self._runtime,
                    repository,
                    rows,
                    commit,
                    meter,
                    total=source.total,
                    place=lambda: source.state.place,
                )
        self._show(summary := _summary(version), output.summary_lines(summary))

    def list_datasets(self, text: str) -> None:
        folder = self._whole(f"{text.rstrip('/')}/@").folder
        found = self._run(partial(datasets_in, folder))
        self._show(found, output.list_lines(found) if found else [])
        for each in found:
            if "error" in each:
                warn(each["error"])
        if not found:
            warn(f"{folder.locate()}: no versioned dataset lies directly in it")

    def info(self, text: str) -> None:
        version = self._version(text)
        columns = {name: str(column) for name, column in version.columns.items()}
        facts = _summary(version) | {"columns": columns, "info": version.manifest.info}
        self._show(facts, output.info_lines(facts))

    def summary(self, text: str) -> None:
        summary = _summary(self._version(text))
        self._show(summary, output.summary_lines(summary))

    def head(self, text: str, count: int) -> None:
        version = self._version(text)
        rows = self._run(partial(blobs.readable_rows, version, count))
        document = [{"key": key, "row": jsonable(cells.describe(row))} for key, row in rows]
        self._show(document, output.head_lines(rows))

    def history(self, text: str, removed_too: bool) -> None:
        versions = self._run(partial(self._whole(text).history, removed_too=removed_too))
        summaries = [version.summary() for version in versions]
        self._show(summaries, output.history_lines(summaries))

    def tag(self, text: str, tags: Sequence[str], remove: bool, force: bool) -> None:
        repository, name = self._find(text)
        if remove:
            self._run(partial(repository.untag, tags, name))
        elif tags:
            self._run(partial(repository.tag, name or LATEST, tags, force=force))
        catalogue = self._run(partial(repository.catalogue, fresh=True))
        with repository.named():
            shown = [catalogue.find(name)] if name and not tags else catalogue.live
        found = {tag: version.name for version in shown for tag in version.tags}
        if catalogue.latest and catalogue.latest in shown:
            found[LATEST] = catalogue.latest.name
        self._show(found, table(found.items()))

    def diff(self, old_text: str, new_text: str) -> None:
        old, new = self._version(old_text), self._version(new_text)
        found: dict[str, list[Any]] = {change: [] for change in _SIGNS}
        counts = dict.fromkeys(_SIGNS, 0)

        async def compare() -> None:
            async with aclosing(diff(old, new)) as differences:
                async for each in differences:
                    counts[each.change] += 1
                    columns = each.columns if each.change == "changed" else []
                    if self._as_json:
                        entry = {"key": each.key, "columns": columns} if columns else each.key
                        found[each.change].append(entry)
                    else:
                        key = json.dumps(each.key, ensure_ascii=False)
                        output.say(f"{_SIGNS[each.change]} {key}  {', '.join(columns)}".rstrip())

        self._run(compare)
        totals = ", ".join(f"{count:,} {change}" for change, count in counts.items())
        self._show({"old": _summary(old), "new": _summary(new)} | found, [totals])

    def copy(self, source: str, destination: str, options: str | None, force: bool) -> None:
        access = None
        if options is not None:
            access = _access(parse_settings(split_mount_options([options])))
        version, there = self._version(source, access), self._whole(destination, to_write=True)
        with output.meter() as meter:
            copied = self._run_with_cleanup(partial(copy, version, there, meter, force=force))
        summary = _summary(copied.version)
        sent = f"sent {human_size(copied.sent_bytes)} in {counted(copied.sent_volumes, 'volume')}"
        counts = {name: count for name, count in vars(copied).items() if name != "version"}
        lines = [output.title(summary), f"{sent}; {copied.present_volumes:,} already there"]
        self._show(summary | counts, lines)
        if linked := version.manifest.linked_bytes:
            warn(f"{human_size(linked)} of it are links, whose targets stay where they are")

    def remove(self, text: str, force: bool) -> None:
        repository, name = self._find(text)
        if (
            name is None
            and text.rstrip("/").endswith(("@", "/version="))
            and "@" not in (Location.parse(text, self._access).name)
        ):  # As `pets@$VERSION` gives, if that is not set.
            raise BadRequest(f"{text}: the version is missing; to remove all, leave out the @")
        names = _names(self._run(partial(repository.remove, name, for_good=force)))
        line = f"removed {', '.join(names) or 'nothing'}"
        if names:
            line += " for good; gc frees the space" if force else "; `recover` undoes this"
        self._show({"dataset": repository.name, "removed": names, "recoverable": not force}, [line])

    def recover(self, text: str) -> None:
        repository, name = self._find(text)
        names = _names(self._run(partial(repository.recover, name)))
        document = {"dataset": repository.name, "recovered": names}
        self._show(document, [f"recovered {', '.join(names)}"])

    def gc(self, text: str, keep_days: int, dry_run: bool) -> None:
        repository = self._whole(text)
        with output.meter() as meter:
            work = partial(collect, repository, meter, keep_days=keep_days, dry_run=dry_run)
            result = self._run_with_cleanup(work)
        amount = f"{counted(result.deleted_objects, 'object')}, {human_size(result.freed_bytes)}"
        lines = [f"{'would delete' if dry_run else 'deleted'} {amount}"]
        if result.running:
            lines = ["deleted nothing: a build, a copy or another gc is running; try again later"]
        if result.forgotten:
            lines.append(f"{'would forget' if dry_run else 'forgot'} {', '.join(result.forgotten)}")
        if result.recoverable:
            kept = ", ".join(result.recoverable)
            lines.append(f"kept {kept}, removed in the last {counted(keep_days, 'day')}")
        self._show({"dataset": repository.name, "dry_run": dry_run} | vars(result), lines)
