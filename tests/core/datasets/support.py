"""Small datasets, and the engine's functions for tests that block."""

from pathlib import Path

from arrayfs import Media, VersionedDataset
from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.locations import Location
from arrayfs.core.datasets.diff import diff
from arrayfs.core.datasets.gc import collect
from arrayfs.core.datasets.progress import Meter
from arrayfs.core.stores.sources import Access
from tests.support.samples import noise


def picture(number, size=2000):
    return Media(noise(size, seed=number), "jpg")


def commit(location, rows, message="", tags=(), **options):
    with VersionedDataset(location, create=True, **options) as dataset:
        for key, row in rows.items():
            if row is None:
                del dataset[key]
            else:
                dataset[key] = row
        return dataset.commit(message, tags=tags)


def contents(location, **options):
    return dict(VersionedDataset(location, **options).items())


def run(work):
    return blocking.runtime().run(work)


def repository(location, **access):
    return Location.parse(location, Access(**access)).repository(blocking.runtime())


def differences(location, old, new, **access):
    found = repository(location, **access)

    async def work():
        return [each async for each in diff(await found.version(old), await found.version(new))]

    return run(work)


def gc(location, **options):
    found = repository(location)
    return run(lambda: collect(found, Meter(), **options))


def stored_bytes(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
