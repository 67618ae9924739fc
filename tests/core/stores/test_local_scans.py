"""Pages of a folder that changes, while its scans are kept or let go at random."""

import random

import pytest

from arrayfs.core.stores import local_scans


@pytest.fixture(autouse=True)
def small_scans(monkeypatch):
    for name, value in {
        "_BLOCK_NAMES": 7,
        "_SMALL_FOLDER": 1000,
        "_LEAST_WINDOW": 500,
        "_MOST_WINDOW": 5000,
    }.items():
        monkeypatch.setattr(local_scans, name, value)


@pytest.mark.parametrize("seed", range(40))
def test_names_that_stay_come_once_and_in_order(seed):
    rng = random.Random(seed)

    def some_names(count):
        return {"".join(rng.choices("ab.é\n\udcff", k=rng.randint(1, 6))) for _ in range(count)}

    staying, limit = some_names(rng.choice([0, 5, 20, 500])), rng.choice([1, 3, 7, 20, 1000])

    def read():
        names = [*staying, *some_names(3)]
        return rng.sample(names, len(names))

    page = local_scans.next_page(read, None, limit, 0)
    listed = list(page.names)
    while cursor := page.next:
        if rng.random() < 0.3:
            del page  # It holds the scan.
        page = local_scans.next_page(read, cursor, limit, 0)
        assert len(page.names) <= limit
        listed += page.names
    assert listed == sorted(set(listed))
    assert staying <= set(listed)


def test_a_kept_scan_serves_many_pages_and_a_cursor_does_not_keep_it():
    passes = []

    def read():
        passes.append(1)
        return (f"{number:03}" for number in range(60))

    announcement = local_scans.next_page(read, None, 10, 0)
    assert not announcement.names and announcement.next.working_memory
    page = local_scans.next_page(read, announcement.next, 10, 1)
    for _ in range(3):
        page = local_scans.next_page(read, page.next, 10, 2)
    assert (len(passes), page.names[0], page.time) == (2, "030", 1)
    cursor = page.next
    del page
    assert cursor.scan() is None
