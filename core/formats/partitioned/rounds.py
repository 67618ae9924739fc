"""How the processes of a save agree, through the store alone.

Rank 0 begins a round by putting a random folder name in the marker. Each rank offers there what it
holds, and rank 0 assigns the boxes. Each rank writes its boxes and reports, and rank 0 finishes the
marker. No process that died before the round began can have written into its folder. Every change
of the marker is conditional, so a round that a later one has replaced can never finish.
"""

import json
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import trio

from arrayfs.core.base import limits
from arrayfs.core.base.errors import (
    ArrayfsError,
    Changed,
    Damaged,
    Exists,
    StoreFailed,
    TimedOut,
    TooLarge,
    brief,
    naming,
)
from arrayfs.core.base.tasks import for_each, gather
from arrayfs.core.codecs.metadata import parse_json
from arrayfs.core.formats.partitioned import checkpoint
from arrayfs.core.formats.partitioned.boxes import write_boxes
from arrayfs.core.formats.partitioned.checkpoint import FINISHED, INDEX, MARKER, ROUND
from arrayfs.core.formats.partitioned.parts import LocalPart
from arrayfs.core.formats.partitioned.plan import Assignment, make_plan, offer
from arrayfs.core.io.deleting import delete_all, names_in
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.stores.backend import Condition, Expected

log = logging.getLogger(__name__)

_GATHERING, _WRITING, _FAILED = "gathering", "writing", "failed"
_NOTES = "notes"
_LONGEST_PAUSE = 2
_REPORT_SECONDS = 10
_CONCURRENT_NOTES = 64


@dataclass
class Save:
    """One process's share in saving a checkpoint."""

    folder: Folder
    rank: int
    ranks: int
    attempt: str
    timeout: float
    metadata: Mapping[str, Any]
    parts: Sequence[LocalPart]

    async def run(self) -> None:
        if (names := await names_in(self.folder)) and MARKER not in names:
            raise Exists(f"{self.folder.locate()}: not empty; a checkpoint needs its own folder")
        await (_Follower(self).run() if self.rank else _Leader(self).run())

    async def read_marker(self) -> tuple[dict[str, Any], Expected]:
        fetched = await self.folder.fresh().read(MARKER, limit=limits.METADATA_BYTES)
        if fetched is None:
            return {}, Condition.ABSENT
        with naming(self.folder.locate(MARKER)):
            checkpoint.check_marker(marker := parse_json(fetched.data))
        return marker, fetched.info

    async def wait(self, check: Callable[[], Awaitable[str | None]]) -> None:
        """Poll `check`, which says what it is still waiting for, until it gives None."""
        started = trio.current_time()
        while awaited := await check():
            if (waited := trio.current_time() - started) >= self.timeout:
                raise TimedOut(
                    f"{self.folder.locate()}: rank {self.rank} waited {self.timeout:g} s "
                    f"for {awaited}"
                )
            await trio.sleep(min(_LONGEST_PAUSE, 0.02 + waited / 8))

    def exists_already(self) -> Exists:
        return Exists(f"{self.folder.locate()}: there is a finished checkpoint already")

    def replaced(self) -> Changed:
        return Changed(f"{self.folder.locate()}: a later attempt at saving it has taken over")


def _dump(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


async def _put(folder: Folder, name: str, document: object) -> None:
    data = await trio.to_thread.run_sync(_dump, document)
    if len(data) > limits.METADATA_BYTES:
        limit = limits.human_size(limits.METADATA_BYTES)
        raise TooLarge(f"{folder.locate(name)}: it would be over the limit of {limit}")
    await folder.write(name, data, replaces=Condition.ABSENT)


async def _get(folder: Folder, name: str) -> dict[str, Any]:
    if (note := await read_json(folder.fresh(), name)) is None:
        raise Damaged(f"{folder.locate(name)}: it has been deleted")
    return note


@asynccontextmanager
async def _reporting_failure(tell: Callable[[str], Awaitable[None]]) -> AsyncIterator[None]:
    """Let the others know of a failure, so that they need not wait out their timeout."""
    try:
        yield
    except (Exception, trio.Cancelled) as error:
        with trio.move_on_after(_REPORT_SECONDS, shield=True), suppress(ArrayfsError):
            await tell(str(error) if isinstance(error, Exception) else "it was cancelled")
        raise


class _Leader:
    def __init__(self, save: Save) -> None:
        self._save = save
        self._name = f"save-{secrets.token_hex(16)}"
        self._round = save.folder.child(self._name)
        self._notes = self._round.child(_NOTES)
        self._marked: Expected = Condition.ABSENT

    async def run(self) -> None:
        save = self._save
        await self._begin()
        async with _reporting_failure(lambda error: self._mark(_FAILED, error=error)):
            own = await trio.to_thread.run_sync(offer, save.parts)
            offers = [own, *(note["offer"] for note in await self._collect("offer"))]
            index, assignments = await trio.to_thread.run_sync(make_plan, offers)
            await _put(self._round, INDEX, {"metadata": save.metadata, **index})
            await for_each(
                lambda rank: _put(self._notes, f"duties-{rank}", {"duties": assignments[rank]}),
                range(1, save.ranks),
                _CONCURRENT_NOTES,
            )
            if save.ranks > 1:
                await self._mark(_WRITING)
            await write_boxes(save.parts, self._round, assignments[0])
            await self._collect("report")
            await self._mark(FINISHED)
        await self._tidy()

    async def _begin(self) -> None:
        marker, self._marked = await self._save.read_marker()
        if marker.get("state") == FINISHED:
            raise self._save.exists_already()
        await self._mark(_GATHERING)

    async def _mark(self, state: str, **more: str) -> None:
        save = self._save
        marker = {"format": checkpoint.FORMAT, "version": checkpoint.VERSION, "state": state}
        marker |= {"folder": self._name, "attempt": save.attempt, "ranks": save.ranks, **more}
        try:
            self._marked = await save.folder.write(MARKER, _dump(marker), replaces=self._marked)
        except Changed as error:
            raise save.replaced() from error

    async def _collect(self, kind: str) -> list[dict[str, Any]]:
        """Wait until every other rank has stored its note of this `kind`, and give those."""
        save = self._save
        notes: dict[int, dict[str, Any]] = {}

        async def fetch(rank: int) -> None:
            notes[rank] = await _get(self._notes, f"{kind}-{rank}")
            if error := notes[rank].get("error"):
                raise StoreFailed(f"{save.folder.locate()}: rank {rank} failed: {error}")

        async def check() -> str | None:
            present = await names_in(self._notes)
            new = [r for r in range(1, save.ranks) if r not in notes and f"{kind}-{r}" in present]
            await gather(fetch, new)
            if not (missing := [rank for rank in range(1, save.ranks) if rank not in notes]):
                return None
            if (await save.read_marker())[0].get("folder") != self._name:
                raise save.replaced()
            return f"the ranks {brief(missing)} to {'begin' if kind == 'offer' else 'finish'}"

        if save.ranks > 1:
            await save.wait(check)
        return [notes[rank] for rank in sorted(notes)]

    async def _tidy(self) -> None:
        """Delete the notes and other rounds. Only after finishing are those known to be dead."""
        folder = self._save.folder
        try:
            await delete_all(self._notes)
            for name in await names_in(folder) - {self._name}:
                if ROUND.fullmatch(name):
                    await delete_all(folder.child(name))
        except ArrayfsError as error:
            log.warning("the checkpoint is saved, but leftovers remain: %s", error)


class _Follower:
    def __init__(self, save: Save) -> None:
        self._save = save
        self._offer: list[Any] = []
        self._joined = ""
        self._passed = ""
        """A round in which another process, dead or alive, has our rank."""

    async def run(self) -> None:
        save = self._save
        self._offer = await trio.to_thread.run_sync(offer, save.parts)
        await save.wait(self._join)
        folder = save.folder.child(self._joined)
        notes, report = folder.child(_NOTES), f"report-{save.rank}"
        async with _reporting_failure(lambda error: _put(notes, report, {"error": error})):
            assignments = (await _get(notes, f"duties-{save.rank}"))["duties"]
            await write_boxes(
                save.parts, folder, [Assignment(*assignment) for assignment in assignments]
            )
            await _put(notes, report, {})
        await save.wait(self._see_finished)

    async def _join(self) -> str | None:
        """The marker may be that of a dead round, so offer in each until one goes on."""
        save = self._save
        marker, _ = await save.read_marker()
        name, state = marker.get("folder"), marker.get("state")
        if state == FINISHED:
            raise save.exists_already()
        if name == self._joined:
            self._check_alive(marker)
            return None if state == _WRITING else "the other ranks to begin"
        awaited = f"rank 0 to begin the attempt {brief(save.attempt)}"
        if marker.get("attempt") != save.attempt:
            return awaited
        if marker.get("ranks") != save.ranks:
            return f"{awaited} with {save.ranks} ranks, not {brief(marker.get('ranks'))}"
        if state == _FAILED:
            return f"{awaited} anew, after this: {marker.get('error')}"
        if state == _GATHERING and name != self._passed:
            try:
                notes = save.folder.child(f"{name}/{_NOTES}")
                await _put(notes, f"offer-{save.rank}", {"offer": self._offer})
            except Changed:
                self._passed = marker["folder"]
            else:
                self._joined = marker["folder"]
                return "the other ranks to begin"
        return f"{awaited} anew, since another process has taken rank {save.rank} in it"

    async def _see_finished(self) -> str | None:
        marker, _ = await self._save.read_marker()
        if marker.get("folder") != self._joined:
            raise self._save.replaced()
        self._check_alive(marker)
        return None if marker["state"] == FINISHED else "the other ranks to finish"

    def _check_alive(self, marker: Mapping[str, Any]) -> None:
        if marker["state"] == _FAILED:
            raise StoreFailed(
                f"{self._save.folder.locate()}: rank 0 gave up: {marker.get('error')}"
            )
