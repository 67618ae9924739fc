"""The datasets in a folder."""

import posixpath
from contextlib import aclosing
from typing import Any

from arrayfs.core.base.errors import Damaged, Denied, NotFound, TooLarge
from arrayfs.core.base.tasks import gather
from arrayfs.core.datasets.documents import CATALOGUE
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.io.folder import Folder


async def datasets_in(folder: Folder) -> list[dict[str, Any]]:
    """Or the folder itself, if it is one. One that cannot be read has an `error`."""
    if await folder.has(CATALOGUE):
        candidates = [folder]
    else:
        async with aclosing(folder.entries()) as entries:
            candidates = [folder.child(entry.name) async for entry in entries if not entry.info]
    return [each for each in await gather(_describe, candidates) if each]


async def _describe(folder: Folder) -> dict[str, Any] | None:
    repository = Repository(folder)
    facts: dict[str, Any] = {
        "name": posixpath.basename(repository.name),
        "dataset": repository.name,
    }
    facts |= {"versions": 0, "removed": 0, "latest": None}
    try:
        catalogue = await repository.catalogue()
        live = len(catalogue.live)
        facts |= {"versions": live, "removed": len(catalogue.versions) - live}
        if catalogue.latest:
            facts["latest"] = (await repository.load(catalogue.latest, catalogue)).summary()
    except (NotFound, Denied):
        return None
    except (Damaged, TooLarge) as error:
        facts["error"] = str(error)
    return facts if facts["versions"] or facts["removed"] or "error" in facts else None
