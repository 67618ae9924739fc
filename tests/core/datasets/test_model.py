"""Random histories, checked against a list of dicts."""

import copy
import random
from collections import Counter
from functools import partial

import pytest

from arrayfs import DatasetReader, VersionedDataset
from arrayfs.core.api import blocking
from arrayfs.core.api.datasets.editor import build
from arrayfs.core.datasets import btree, volumes
from arrayfs.core.datasets.changeset import Commit
from arrayfs.core.datasets.progress import Meter
from tests.core.datasets.support import contents, differences, gc, picture, repository, run

PICTURES = [picture(number, 600) for number in range(12)]


@pytest.fixture(autouse=True)
def tall_trees(monkeypatch):
    monkeypatch.setattr(btree, "_LEAF_BYTES", 120)
    monkeypatch.setattr(btree, "_CHILDREN", 3)
    monkeypatch.setattr(volumes, "VOLUME_BYTES", 8000)


def in_order(keys):
    return sorted(keys, key=lambda key: (isinstance(key, str), key))


def random_key(rng):
    return rng.choice([rng.randrange(-20, 120), f"é{rng.randrange(60)}", "", "\U0001f600"])


def random_row(rng):
    values = [rng.randrange(3), "x" * rng.choice([1, 900]), None, rng.choice(PICTURES), [1, {2: 3}]]
    return {name: rng.choice(values) for name in rng.sample("abcd", rng.randrange(4))}


def edit_in_python(rng, path, rows):
    with VersionedDataset(path, create=True) as dataset:
        for _ in range(rng.choice([0, 1, 5, 150])):
            key, row, action = random_key(rng), random_row(rng), rng.random()
            if action < 0.3:
                dataset[key] = rows[key] = row
            elif action < 0.5:
                dataset.update(key, row)
                rows[key] = rows.get(key, {}) | row
            elif action < 0.6:
                key = dataset.append(row)
                assert key not in rows
                rows[key] = row
            elif action < 0.9 and key in rows:
                del dataset[key], rows[key]
            elif action > 0.95:
                assert (dataset.get(key), len(dataset)) == (rows.get(key), len(rows))
        if rng.random() < 0.2:
            for key in in_order(rows)[rng.randrange(3) :][: rng.choice([40, 1000])]:
                del dataset[key], rows[key]
        assert list(dataset.items()) == [(key, rows[key]) for key in in_order(rows)]
        dataset.commit()


def edit_by_building(rng, path, rows):
    given = {random_key(rng): random_row(rng) for _ in range(rng.choice([1, 80]))}
    if overwrite := rng.random() < 0.5:
        given = {key: row for key, row in rows.items() if rng.random() < 0.9} | given
        rows.clear()
    rows |= {key: rows.get(key, {}) | row for key, row in given.items()}
    commit = Commit(mode="overwrite" if overwrite else "patch")
    build(blocking.runtime(), repository(path), given.items(), commit, Meter())


@pytest.mark.parametrize("seed", range(4))
def test_every_version_reads_as_it_was_committed(tmp_path, seed):
    rng, path, rows, history = random.Random(seed), tmp_path / "d", {}, []
    for _ in range(8):
        rng.choice([edit_in_python, edit_in_python, edit_by_building])(rng, path, rows)
        history.append(copy.deepcopy(rows))
    gone = rng.sample(range(7), 2)
    for number in gone:
        run(partial(repository(path).remove, f"v{number}", for_good=True))
    assert gc(path).deleted_objects >= 2
    kept = [number for number in range(8) if number not in gone]
    for number in kept:
        expected = history[number]
        found = contents(path, version=f"v{number}")
        assert list(found.items()) == [(key, expected[key]) for key in in_order(expected)]
        assert len(DatasetReader(f"{path}@/version=v{number}")) == len(expected)
        manifest = run(partial(repository(path).version, f"v{number}")).manifest
        counted = {name: sum(types.values()) for name, types in manifest.columns.items()}
        assert counted == Counter(name for row in expected.values() for name in row)
    for _ in range(6):
        one, other = rng.choice(kept), rng.choice(kept)
        old, new = history[one], history[other]
        expected = [
            ("added" if key not in old else "removed" if key not in new else "changed", key)
            for key in in_order(old.keys() | new.keys())
            if old.get(key) != new.get(key)
        ]
        found = differences(path, f"v{one}", f"v{other}")
        assert [(each.change, each.key) for each in found] == expected
        keys = in_order(new)
        assert all(keys[each.new_position] == each.key for each in found if each.new is not None)
