"""Checkpoints saved by several processes, and dicts of arrays as one file."""

import itertools
import json
from contextlib import ExitStack

import bintensors.numpy
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import arrayfs
from arrayfs import Part
from arrayfs.core.base.errors import ArrayfsError, BadRequest
from arrayfs.core.formats.partitioned import plan
from tests.core.api.support import by_tensorstore, forked, noise, reach
from tests.support.docs import examples
from tests.support.mounts import raises_errno, wait_for

MARKER = "arrayfs-checkpoint.json"


def model(seed=0):
    return {
        "embed": noise((1000, 8), "float32", seed),
        "mlp/w": noise((16, 50), ml_dtypes.bfloat16, seed + 1),
        "few": noise((2, 3), "int8", seed + 2),
        "norm": noise(16, "float64", seed + 3),
        "step": np.int64(seed),
        "none": np.zeros((0, 4), "float32"),
    }


def share(size, rank, ranks):
    sizes = [len(part) for part in np.array_split(range(size), ranks)]
    return slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


def indexes(rank, ranks):
    return {
        "embed": share(1000, rank, ranks),
        "mlp/w": (..., share(50, rank, ranks)),
        "few": share(2, rank, ranks),
    }


def save(url, rank, ranks=3, seed=0, attempt="job", **options):
    whole = model(seed)
    cut = {k: Part(whole[k][at], whole[k].shape, at) for k, at in indexes(rank, ranks).items()}
    future = arrayfs.save_checkpoint(
        url, whole | cut, rank=rank, ranks=ranks, attempt=attempt, metadata={"at": seed}, **options
    )
    for name in (*cut, "norm"):
        whole[name][...] = 0  # The caller goes on training.
    return future


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape), name
        assert found[name].tobytes() == values.tobytes(), name


def state(path):
    return json.loads((path / MARKER).read_text()) if (path / MARKER).exists() else {}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(plan, "CHUNK_BYTES", 4096)


def test_three_processes_save_and_four_restore_only_their_own_chunks(gcs):
    url, options = f"{gcs.source}/run/100", reach(gcs)
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(forked(lambda r: save(url, r, **options).result(), rank))
            for rank in range(3)
        ]
        for process in ranks:
            process.join(60)
        assert [process.exitcode for process in ranks] == [0, 0, 0]
    written = [
        r.key for r in gcs.log() if r.kind == "write" and "/c" in r.key.partition("save-")[2]
    ]
    assert len(written) == len(set(written)) == 12 + 3 + 2 + 1 + 1  # Replicas are stored once.

    bounds = [0, 84, 168, 252, 334, 418, 502, 586, 667, 751, 835, 919, 1000]
    for rank in range(4):
        rows = share(1000, rank, 4)
        found = arrayfs.load_checkpoint(url, {"embed": rows}, **options)
        assert_same(found, {"embed": model()["embed"][rows]})
        touched = sum(a < rows.stop and rows.start < b for a, b in itertools.pairwise(bounds))
        reads = gcs.reads("run/100/save-")
        assert set(reads.values()) == {1}
        assert len(reads) == touched + 1  # And the index.
        mine = arrayfs.load_checkpoint(url, indexes(rank, 4), **options)
        assert_same(mine, {name: model()[name][at] for name, at in indexes(rank, 4).items()})
        gcs.log()
    restored = arrayfs.load_checkpoint(url, **options)
    assert_same(restored, model())
    assert restored.metadata == {"at": 0}


def test_a_failing_store_changes_nothing(gcs):
    url = f"{gcs.source}/ckpt"
    with gcs.faults(fail=0.05, lose=0.1):
        for future in [save(url, rank, **reach(gcs)) for rank in range(3)]:
            future.result()
    assert_same(arrayfs.load_checkpoint(url, **reach(gcs)), model())


@pytest.mark.parametrize("stage", ["gathering", "writing"])
def test_what_a_killed_attempt_left_never_counts(gcs, stage):
    """Even under the same name of the attempt, and when only one new rank has begun."""
    url, options = f"{gcs.source}/ckpt", reach(gcs)
    old = [0, 1] if stage == "gathering" else [0, 1, 2]
    last_note = "offer-1" if stage == "gathering" else "report-1"
    seen = []
    with gcs.faults(match=r"report-2", stall=True), ExitStack() as stack:
        for rank in old:
            stack.enter_context(forked(lambda r: save(url, r, seed=7, **options).result(), rank))
        wait_for(lambda: seen.extend(gcs.log()) or any(r.key.endswith(last_note) for r in seen), "")
    futures = [save(url, 2, **options)]
    with pytest.raises(TimeoutError):
        futures[0].result(0.2)
    futures.append(save(url, 0, **options))
    with pytest.raises(TimeoutError):
        futures[1].result(0.2)
    with pytest.raises(arrayfs.Damaged, match="unfinished"):
        arrayfs.load_checkpoint(url, **options)
    for future in [*futures, save(url, 1, **options)]:
        future.result()
    assert_same(arrayfs.load_checkpoint(url, **options), model())


def test_survivors_of_an_earlier_attempt_are_shut_out_and_its_leftovers_deleted(tmp_path):
    old = [save(tmp_path, rank, seed=7, attempt="first", timeout=3) for rank in (0, 1)]
    wait_for(lambda: list(tmp_path.glob("save-*/notes/offer-1")), "the first attempt")
    for future in [save(tmp_path, rank, 2, attempt="second") for rank in (1, 0)]:
        future.result()
    assert isinstance(old[0].exception(), arrayfs.Changed)
    assert isinstance(old[1].exception(), arrayfs.Exists)
    assert_same(arrayfs.load_checkpoint(tmp_path), model())
    assert {path.name for path in tmp_path.iterdir()} == {MARKER, state(tmp_path)["folder"]}
    with pytest.raises(arrayfs.Exists, match="finished checkpoint"):
        save(tmp_path, 0, 1).result()


def test_a_rank_that_cannot_write_fails_them_all(gcs):
    with gcs.faults(match=r"/0\.1/c", status=403):
        errors = [
            f.exception() for f in [save(f"{gcs.source}/c", r, **reach(gcs)) for r in range(3)]
        ]
    assert isinstance(errors[1], arrayfs.Denied)
    assert all("rank 1 failed" in str(errors[rank]) for rank in (0, 2))
    with pytest.raises(arrayfs.Damaged, match=r"unfinished.*rank 1 failed"):
        arrayfs.load_checkpoint(f"{gcs.source}/c", **reach(gcs))


def test_a_missing_rank_is_named(tmp_path):
    with pytest.raises(arrayfs.TimedOut, match=r"ranks \[1, 2\] to begin"):
        save(tmp_path, 0, timeout=0.05).result()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Part(np.ones(2), [6], slice(4, 6)), "gap"),
        (Part(np.ones(4), [6], slice(2, 6)), "overlap"),
        (Part(np.ones(3, "f4"), [6], slice(3, 6)), "float64 .* for rank 0, but float32"),
    ],
)
def test_parts_that_do_not_fit_together_fail_on_every_rank(tmp_path, other, cause):
    futures = [
        arrayfs.save_checkpoint(tmp_path, {"w": part}, rank=rank, ranks=2, attempt="a")
        for rank, part in enumerate([Part(np.ones(3), [6], slice(3)), other])
    ]
    for future in futures:
        with pytest.raises(ArrayfsError, match=f"'w'.*{cause}"):
            future.result()


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        ({"w": Part(np.ones(2), [6], slice(3))}, {}, r"shape \(2,\), but the index takes \(3,\)"),
        ({"w": Part(np.ones(3), [6], slice(0, 6, 2))}, {}, "without steps"),
        ({"w": np.array(["text"])}, {}, "must be numeric"),
        ({"a/b": 1, "a": {"b": 2}}, {}, "two tensors"),
        ({}, {"ranks": 2}, "attempt="),
        ({}, {"rank": 1}, "rank must be"),
        ({}, {"metadata": {"f": print}}, "JSON"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tmp_path, tensors, options, cause):
    with pytest.raises(arrayfs.BadRequest, match=cause):
        arrayfs.save_checkpoint(tmp_path, tensors, **options)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for rank in range(2):
        with pytest.raises(arrayfs.Exists, match="not empty"):
            save(tmp_path, rank).result()


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples("saving.md", "python")), {})
    assert arrayfs.open("run/1200@/embed").shape == (1000, 64)


def test_blocks_of_a_mesh_with_replicas_and_every_type(tmp_path):
    whole = noise((7, 9), "complex64")
    boxes = [(rows, cols) for rows in np.s_[:3, 3:] for cols in np.s_[:5, 5:]]
    types = ["bool", ">i4", "float16", ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    others = {np.dtype(each).name: (noise(5) % 7).astype(each) for each in types}
    futures = [
        arrayfs.save_checkpoint(
            tmp_path,
            {"w": [Part(whole[box], whole.shape, box) for box in boxes[rank : rank + 3]]}
            | ({"only": others} if rank else {}),
            rank=rank,
            ranks=2,
            attempt="a",
        )
        for rank in range(2)
    ]
    assert [future.result() for future in futures] == [None, None]
    others["int32"] = others["int32"].astype("<i4")
    expected = {"w": whole} | {f"only/{name}": values for name, values in others.items()}
    assert_same(arrayfs.load_checkpoint(tmp_path), expected)
    last_rows = arrayfs.load_checkpoint(
        tmp_path, lambda _, shape: np.s_[-2:] if shape[1:] else None
    )
    assert_same(last_rows, {"w": whole[-2:]})
    box = by_tensorstore(tmp_path / state(tmp_path)["folder"] / "0.3")
    np.testing.assert_array_equal(box.read().result(), whole[3:, 5:])


def test_the_mount_shows_it_and_says_what_is_wrong(local, mount):
    for name in ("good", "newer", "damaged", "lacking"):
        for future in [save(local.root / name, rank, 2) for rank in range(2)]:
            future.result()
    assert save(local.root / "half", 0, timeout=0.01).exception()
    (local.root / "newer" / MARKER).write_text(
        json.dumps(state(local.root / "newer") | {"version": 2})
    )
    chunk = next(local.root.glob("damaged/save-*/0.0/c.0.0"))
    chunk.write_bytes(b"\xff" + chunk.read_bytes()[1:])
    next(local.root.glob("lacking/save-*/0.0/c.0.0")).unlink()
    mounted = mount(local)
    info = json.loads((mounted / "good@/info.json").read_text())
    assert (info["kind"], info["tensors"]["mlp/w"]["dtype"]) == ("checkpoint", "bfloat16")
    assert (mounted / "good@/mlp/w/data.raw").read_bytes() == model()["mlp/w"].tobytes()
    assert_same(safetensors.numpy.load_file(mounted / "good@/data.safetensors"), model())
    causes = {
        "half": "unfinished",
        "newer": "version 2",
        "damaged": "checksum",
        "lacking": "missing",
    }
    for name, cause in causes.items():
        with raises_errno(5):
            (mounted / f"{name}@/embed/data.raw").read_bytes()
        assert cause in mounted.why(f"{name}@/embed/data.raw")


def test_the_real_libraries_load_one_file(tmp_path):
    tensors = model() | {"turned": noise((3, 4)).T, "flag": np.array([True, False])}
    arrayfs.save_tensors(tmp_path / "new/m.safetensors", tensors, metadata={"format": "pt"})
    assert_same(safetensors.numpy.load_file(tmp_path / "new/m.safetensors"), tensors)
    with safetensors.safe_open(tmp_path / "new/m.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}
    del tensors["mlp/w"]  # The library's NumPy side has no bfloat16.
    arrayfs.save_tensors(tmp_path / "m.bt", tensors)
    assert_same(bintensors.numpy.load_file(tmp_path / "m.bt"), tensors)
    with pytest.raises(arrayfs.Exists):
        arrayfs.save_tensors(tmp_path / "m.bt", {})
    for name, bad, cause in [("m.pt", 1, "must end in"), ("c.bt", 1j, "has no complex128")]:
        with pytest.raises(arrayfs.BadRequest, match=cause):
            arrayfs.save_tensors(tmp_path / name, {"x": bad})


def test_one_file_in_the_background_on_an_object_store(gcs):
    url, values = f"{gcs.source}/m.bt", noise(100)
    arrayfs.save_tensors(url, {"old": 1}, **reach(gcs))
    with gcs.faults(stall=True):
        future = arrayfs.save_tensors(url, {"w": values}, overwrite=True, wait=False, **reach(gcs))
        values[:] = 0
    future.result()
    assert_same(arrayfs.load_checkpoint(url, **reach(gcs)), {"w": noise(100)})


def test_ranks_must_agree_on_the_values_under_one_name(tmp_path):
    futures = [
        arrayfs.save_checkpoint(
            tmp_path, {"same": np.nan, "seed": rank // 2}, rank=rank, ranks=3, attempt="job"
        )
        for rank in range(3)
    ]
    for future in futures:
        with pytest.raises(
            arrayfs.ArrayfsError, match=r"'seed' has different values .* rank 0 and rank 2"
        ):
            future.result()
    assert state(tmp_path)["state"] == "failed"


def test_replicas_within_one_process_must_agree_too(tmp_path):
    parts = [Part(np.full(2, device), (2,), ...) for device in range(2)]
    with pytest.raises(BadRequest, match="different values"):
        arrayfs.save_checkpoint(tmp_path, {"w": parts}).result()
