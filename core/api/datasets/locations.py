"""From `PATH_OR_URL[@VERSION]` to a repository, for callers that block."""

import os
from dataclasses import dataclass

import trio

from arrayfs.core.api.blocking import Runtime
from arrayfs.core.base.errors import BadRequest, NotFound, StoreFailed, brief
from arrayfs.core.datasets.repository import Repository
from arrayfs.core.stores.sources import Access, local_path, split_location


@dataclass(frozen=True)
class Location:
    source: str
    name: str
    version: str | None
    access: Access

    @classmethod
    def parse(cls, location: str | os.PathLike[str], access: Access) -> "Location":
        """A version is written `pets@v3`, or as in a mount. A last `@` alone means none."""
        if not (text := os.fspath(location)):
            raise BadRequest("the dataset's folder or URL is missing")
        source, names = split_location(text)
        name, *views = names or [""]
        version = None
        if "@" in name:
            name, _, version = name.rpartition("@")
        match views:
            case ["versions", version]:
                pass
            case [view] if view.startswith("version="):
                version = view.removeprefix("version=")
            case [_, *_]:
                raise BadRequest(f"{brief(text, 200)}: write DATASET or DATASET@VERSION")
        return cls(source, name, version or None, access)

    def repository(self, runtime: Runtime, *, to_write: bool = False) -> Repository:
        """Opens the repository. With `to_write`, missing local parent folders are made."""
        if (path := local_path(self.source)) is not None and not os.path.isdir(path):
            if not to_write:
                raise NotFound(f"{path}: no such folder")
            try:
                os.makedirs(path, exist_ok=True)
            except OSError as error:
                raise StoreFailed(f"cannot make the folder {path}: {error.strerror}") from error

        if path and os.path.isfile(file := os.path.join(path, self.name)):
            raise BadRequest(f"{file}: it is a file, and a versioned dataset is a folder")

        async def find() -> Repository:
            bucket = runtime.bucket(self.source, self.access)
            if to_write:
                bucket.store.backend.check_writable()
            await bucket.store.check()
            return Repository(bucket.folder("", trio.current_time()).child(self.name))

        return runtime.run(find)
