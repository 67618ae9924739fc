"""The reader and the writer."""

import json
import os
import pickle
import random
import sys

import granular
import numpy as np
import pytest

from arrayfs import ArrayfsError, DatasetReader, DatasetWriter
from tests.core.formats.records.clips import CLIP_SPEC, CLIPS
from tests.core.formats.records.support import (
    FIXTURES,
    SPEC,
    objects_of,
    permutation,
    point,
    write_granular,
)
from tests.support.environment import CHECKOUT
from tests.support.mounts import run

KILLED = """
import os, signal, sys, arrayfs
from tests.core.formats.records.clips import CLIP_SPEC, CLIPS
writer = arrayfs.DatasetWriter(sys.argv[1], CLIP_SPEC, shardlen=2)
for clip in CLIPS[:3]:
    writer.append(clip)
os.kill(os.getpid(), signal.SIGKILL)
"""


def write(folder, spec, points, **options):
    with DatasetWriter(folder, spec, **options) as writer:
        for each in points[len(writer) :]:
            writer.append(each)


def test_reading(tmp_path):
    write_granular(tmp_path, 300, shardlen=128)
    reader = DatasetReader(tmp_path)
    assert (len(reader), reader.spec) == (300, SPEC)
    np.testing.assert_equal(list(reader), [point(number) for number in range(300)])
    np.testing.assert_equal(pickle.loads(pickle.dumps(reader))[np.int64(-1)], point(299))
    assert reader[5, ("id", "text")] == {"id": 5, "text": point(5)["text"]}
    assert reader[126:130, {"id": True, "x": False}] == {"id": [126, 127, 128, 129]}
    assert reader[np.array([9, 2]), "id"] == {"id": [9, 2]}
    assert reader[0:0, ["id"]] == {"id": []}
    view = DatasetReader(f"{tmp_path}@/shuffle=7/select=id")
    assert [each["id"] for each in view] == permutation(300, 7)
    for index, error in [
        (300, IndexError),
        ((0, "no"), KeyError),
        ((0, {"id": range(1)}), TypeError),
    ]:
        with pytest.raises(error):
            reader[index]
    for location, cause in ("nothing", "no such"), ("000000/spec.json", "not a record dataset"):
        with pytest.raises(ArrayfsError, match=cause):
            DatasetReader(tmp_path / location)


def test_sequences_and_decoders():
    reader = DatasetReader(FIXTURES / "granular-0.21.2", {"bytes": len})
    assert reader.available(2) == dict.fromkeys(CLIP_SPEC, True) | {
        "frames": range(6),
        "tags": range(1),
    }
    assert reader[4, {"frames": range(9, 99), "tags": True}] == {"frames": [12, 13, 13], "tags": []}
    assert reader[1, {"frames": slice(5, None)}] == {"frames": []}
    assert DatasetReader(FIXTURES / "granular-0.21.2", decode=False)[0, ["id"]] == {"id": b"\1"}


def test_reading_from_a_bucket(gcs):
    gcs.put_all(objects_of(FIXTURES / "granular-0.19.0"))
    reader = DatasetReader(f"{gcs.source}/d", anonymous=True, endpoint=gcs.url)
    np.testing.assert_equal(list(reader), CLIPS)


def test_granular_reads_what_we_write(tmp_path):
    spec = SPEC | {"n": "int", "u": "u64", "tree": "tree", "own": "reversed"}
    points = [
        point(at) | {"n": n, "u": 2**64 - 1, "tree": {"a": [np.eye(2), 1]}, "own": b"abc"}
        for at, n in enumerate([0, 127, 128, 200, -1, -129, 2**100])
    ]
    codec = {"reversed": lambda data: data[::-1]}
    for start, part in (0, points[:2] + points[4:6]), (1, points[2:4] + points[6:]):
        write(tmp_path, spec, part, encoders=codec, shardlen=2, shardstart=start, shardstep=2)
    with granular.ShardedDatasetReader(tmp_path, granular.decoders | codec, False) as theirs:
        np.testing.assert_equal([theirs[number] for number in range(len(theirs))], points)
    np.testing.assert_equal(list(DatasetReader(tmp_path, codec)), points)


def test_sequences_are_written_as_granular_0_21_writes_them(tmp_path):
    write(tmp_path, CLIP_SPEC, CLIPS[:2])
    write(tmp_path, CLIP_SPEC, CLIPS)
    assert objects_of(tmp_path) == objects_of(FIXTURES / "granular-0.21.2")


def test_empty_values_in_sequences(tmp_path):
    points = [{"a": [b"", b""], "b": ""}, {"a": [], "b": "x"}]
    for count in range(3):
        write(tmp_path, {"a": "bytes[]", "b": "utf8"}, points[:count])
        assert list(DatasetReader(tmp_path)) == points[:count]


def test_resuming_after_a_real_kill(tmp_path):
    assert run(sys.executable, "-c", KILLED, tmp_path, check=False).returncode == -9
    with pytest.warns(UserWarning, match="has not closed"):
        np.testing.assert_equal(list(DatasetReader(tmp_path)), CLIPS[:3])
    write(tmp_path, CLIP_SPEC, CLIPS, shardlen=2)
    np.testing.assert_equal(list(DatasetReader(tmp_path)), CLIPS)
    assert not list(tmp_path.rglob("*.idx"))


@pytest.mark.parametrize("sequences", [False, True])
def test_resuming_from_anywhere_within_a_record(tmp_path, sequences, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    spec, points = (CLIP_SPEC, CLIPS) if sequences else (SPEC, [point(n) for n in range(5)])
    with DatasetWriter(tmp_path / "whole", spec) as writer:
        states = [objects_of(tmp_path / "whole") for each in points if writer.append(each) >= 0]
    order = [f"d/{key}.{end}" for key in [*spec, *["refs"] * sequences] for end in ("bag", "idx")]
    rng = random.Random(0)
    for cut, name in enumerate(order):
        state = states[1] | {key: states[2][key] for key in order[:cut]}
        state[name] = states[2][name][: rng.randint(len(state[name]), len(states[2][name]))]
        (folder := tmp_path / str(cut)).mkdir()
        for key, data in state.items():
            (folder / key[2:]).write_bytes(data)
        write(folder, spec, points)
        assert objects_of(folder) == objects_of(tmp_path / "whole")


def test_a_refusal_changes_nothing(tmp_path):
    with DatasetWriter(tmp_path, SPEC) as writer:
        writer.append(point(0))
        for bad in {"id": 1}, point(1) | {"text": 5}, point(1) | {"x": np.array([None])}:
            with pytest.raises((ValueError, TypeError)):
                writer.append(bad)
        with pytest.raises(ArrayfsError, match="another writer"):
            DatasetWriter(tmp_path, SPEC)
        assert writer.append(point(1)) == 1
    np.testing.assert_equal(list(DatasetReader(tmp_path)), [point(0), point(1)])
    (tmp_path / "id.idx").unlink()
    before = objects_of(tmp_path)
    for spec, cause in (SPEC, r"id\.bag"), ({"id": "int"}, "has the spec"):
        with pytest.raises(ArrayfsError, match=cause):
            DatasetWriter(tmp_path, spec)
    for spec in {}, {"../a": "int"}, {"a": "int[][]"}, {"a": "int[]", "refs": "int"}:
        with pytest.raises(ValueError, match="bad spec"):
            DatasetWriter(tmp_path / "new", spec)
    assert objects_of(tmp_path) == before


def test_the_example_in_the_docs(tmp_path):
    code = (CHECKOUT / "docs/records-python.md").read_text().split("```python\n")[1]
    (tmp_path / "example.py").write_text(code.partition("```")[0])
    assert run(sys.executable, "example.py", cwd=tmp_path).stderr == ""


def test_a_spec_whose_keys_were_reordered(tmp_path):
    spec = {"a": "utf8[]", "b": "utf8[]", "c": "int"}
    points = [{"a": ["x"] * n, "b": ["y"] * (3 - n), "c": n} for n in range(3)]
    write(tmp_path, spec, points[:2])
    for order in "bac", "cba":
        (tmp_path / "spec.json").write_text(json.dumps({key: spec[key] for key in order}))
        assert list(DatasetReader(tmp_path)) == points[:2]
    write(tmp_path, spec, points)
    assert list(DatasetReader(tmp_path)) == points
