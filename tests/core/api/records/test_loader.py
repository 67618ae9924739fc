"""The loader's order, its state, and its workers."""

import multiprocessing
import os
import pickle
import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from arrayfs import DatasetReader, Loader
from tests.core.formats.records.support import permutation, point, write_granular

TEN = [{"id": number} for number in range(10)]


def ids(loader, count):
    return [batch["id"].tolist() for batch in islice(loader, count)]


def test_granulars_order():
    assert ids(Loader(TEN, 10, workers=0), 2) == [
        [4, 6, 2, 7, 3, 5, 9, 0, 8, 1],
        [9, 1, 3, 8, 7, 6, 0, 4, 2, 5],
    ]
    loader = Loader(TEN, 3, shard_id=1, num_shards=2, workers=0)
    assert ids(loader, 3) == [[7, 3, 5], [1, 9, 1], [6, 0, 4]]
    assert loader.save() == {"step": 18, "seed": 0, "length": 10}
    assert ids(Loader(TEN[:3], 7, shuffle=False, workers=0), 1) == [[0, 1, 2, 0, 1, 2, 0]]


def test_workers_deliver_the_views_order_and_resume(tmp_path):
    write_granular(tmp_path, 300)
    order = [each["id"] for each in DatasetReader(f"{tmp_path}@/shuffle=7")]
    assert order == permutation(300, 7)
    fns = [lambda record, seed: record | {"seed": np.array(seed)}]
    with Loader(DatasetReader(tmp_path), 100, fns=fns, seed=7, workers=2) as loader:
        first, state = next(loader), loader.save()
        assert first["blob"] == [point(number)["blob"] for number in order[:100]]
        assert first["x"].shape == (100, 2, 3) and first["x"].flags.writeable
        assert first["seed"].tolist() == [[7, step] for step in range(100)]
        expected = [order[100:200], order[200:], permutation(300, 7, 1)[:100]]
        assert ids(loader, 3) == expected
        loader.load(state)
        assert ids(loader, 3) == expected
    other = Loader(DatasetReader(tmp_path), 5, shard_id=1, num_shards=3, workers=0)
    other.load(state)
    assert ids(other, 1) == [order[105:110]]


def test_a_failing_worker_raises_in_the_caller():
    def fail(record, seed):
        if seed[1] == 3:
            raise KeyError("no good")
        if seed[1] == 20:
            os._exit(3)
        return record

    with Loader(TEN, 2, fns=[fail], workers=1) as loader:
        next(loader)
        with pytest.raises(KeyError, match="no good") as caught:
            next(loader)
        assert "in fail" in caught.value.__notes__[-1] and loader.save()["step"] == 2
        loader.load({"step": 20})
        with pytest.raises(RuntimeError, match="exit status 3"):
            next(loader)


def test_ragged_arrays_are_explained():
    with pytest.raises(ValueError, match=r"'x'.*differ in shape"):
        next(Loader([{"x": np.zeros(1)}, {"x": np.zeros(2)}], 2, workers=0))


def test_the_state_of_another_dataset_is_refused():
    loader = Loader(TEN, 2, shuffle=False, workers=0)
    with pytest.raises(ValueError, match="of 9 records, but this one has 10"):
        loader.load(Loader(TEN[:9], 2, workers=0).save())
    loader.load({"step": 4, "seed": 0})  # Granular's states have no length.
    assert ids(loader, 1) == [[4, 5]]


def take_as_a_pytorch_worker(loader, number, count, results):
    worker = SimpleNamespace(id=number, num_workers=2)
    sys.modules["torch.utils.data"] = SimpleNamespace(get_worker_info=lambda: worker)
    results.put(ids(loader, count))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_copies_in_pytorch_workers_take_turns_and_no_pass_repeats_another(method):
    loader, context = Loader(TEN, 2, workers=0), multiprocessing.get_context(method)
    expected, results = ids(pickle.loads(pickle.dumps(loader)), 12), context.SimpleQueue()
    for number, wanted in (0, [0, 2, 4]), (1, [1, 3, 5]), (1, [7, 9, 11]), (0, [6, 8, 10]):
        worker = context.Process(target=take_as_a_pytorch_worker, args=(loader, number, 3, results))
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        assert results.get() == [expected[at] for at in wanted]
    for use in loader.save, loader.__next__:
        with pytest.raises(RuntimeError, match="num_workers=0"):
            use()
    loader.load({"step": 2})
    assert ids(loader, 1) == expected[1:2]


def test_a_deep_prefetch_does_not_deadlock():
    with Loader([{"id": 1}] * 1000, 256, workers=1, prefetch=2000) as loader:
        assert next(loader)["id"].shape == (256,)


def test_workers_run_on_a_python_without_memfd_create():
    def as_in_conda(record, seed):
        vars(os).pop("memfd_create", None)
        return record

    with Loader(TEN, 2, fns=[as_in_conda], shuffle=False, workers=1) as loader:
        assert ids(loader, 2) == [[0, 1], [2, 3]]
