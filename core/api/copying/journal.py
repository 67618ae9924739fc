"""The record of a copy under way. Its progress is not in it: a chunk that exists is finished."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from arrayfs.core.base.errors import Changed, Damaged, naming
from arrayfs.core.codecs.metadata import dump_json, expect, expect_shape
from arrayfs.core.io.folder import Folder, read_json
from arrayfs.core.stores.backend import Condition

NAME = "arrayfs-copy.json"
_VERSION = 1


@dataclass(frozen=True)
class Journal:
    source: str
    fingerprint: str
    layout: str
    """A digest of the metadata that the copy will get."""
    stage_chunks: Sequence[int]
    """The chunks of the staging array, or () if the copy has none."""
    token: str = field(default_factory=lambda: secrets.token_hex(16))

    async def store(self, folder: Folder) -> None:
        document = dump_json({"version": _VERSION, **asdict(self)})
        await folder.write(NAME, document, replaces=Condition.ABSENT)

    async def check_current(self, folder: Folder) -> None:
        found = await read_journal(folder)
        if found is None or found.token != self.token:
            raise Changed(
                f"{folder.locate()}: this copy's {NAME} is not there; another copy has taken "
                "over, or this is another machine's folder"
            )


async def read_journal(folder: Folder) -> Journal | None:
    if (document := await read_json(folder.fresh(), NAME)) is None:
        return None
    with naming(folder.locate(NAME)):
        if (version := expect(document.get("version"), int, "version")) != _VERSION:
            raise Damaged(f"it has version {version}, and this arrayfs knows {_VERSION}")
        source, fingerprint, layout, token = (
            expect(document.get(key), str, key)
            for key in ("source", "fingerprint", "layout", "token")
        )
        chunks = expect_shape(document.get("stage_chunks"), "stage_chunks", least=1)
    return Journal(source, fingerprint, layout, chunks, token)
