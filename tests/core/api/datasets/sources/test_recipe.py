"""dataset.yaml, the flags that override it, and functions as sources."""

import sys

import click
import pytest

from arrayfs.core.base.errors import ArrayfsError
from arrayfs.core.stores.sources import Access
from arrayfs.daemon.cli.datasets import source_flags
from arrayfs.daemon.datasets.build_plan import plan_build
from tests.core.api.datasets.sources.support import fill

RECIPE = """\
version: 1.0
name: 007
from: data/t.csv
message: no
tags: [007, no, 1.10]
overwrite: yes
key: id
types:
  n: int
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    sys.modules.pop("own_rows", None)


def plan(*words, dataset=None, tags=(), modes=()):
    command = click.command()(source_flags(lambda **flags: flags))
    flags = command.main(list(words), standalone_mode=False)
    return plan_build(dataset, tags, None, modes, flags, print)


def rows(*words, **given):
    return list(plan(*words, **given).open(Access(), print).rows)


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE,
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        "\ufeff" + RECIPE.replace(": ", ":\xa0"),
    ],
    ids=["clean", "windows", "pasted"],
)
def test_text_stays_text(tmp_path, saved):
    fill(tmp_path, {"dataset.yaml": saved, "data/t.csv": "id,n\n007,007\n"})
    found = plan()
    assert (found.dataset, found.message, found.mode) == ("007", "no", "overwrite")
    assert found.tags == ["007", "no", "1.10"]
    assert rows() == [("007", {"id": "007", "n": 7})]


def test_flags_override_it_and_its_paths_start_at_it(tmp_path):
    fill(tmp_path, {"a/b.yaml": RECIPE + "link: true\n", "dataset.yaml": "unread: 1"})
    assert (plan("-f", "a/b.yaml").dataset, plan("--from", "a/b.yaml").source) == (
        "a/007",
        "a/data/t.csv",
    )
    words = ["-f", "a/b.yaml", "--from", "x", "--no-link", "--type", "m=bool"]
    found = plan(*words, dataset="d", tags=["t"], modes=["patch"])
    assert (found.dataset, found.source, found.tags, found.mode) == ("d", "x", ("t",), "patch")
    assert (found.options.link, found.options.types) == (False, {"n": "int", "m": "bool"})
    assert plan("--from", "x", dataset="d").tags == ()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tag: a", "unknown key 'tag'; did you mean tags"),
        ("link: maybe", "link must be true or false, not 'maybe'"),
        ("message: [a]", "message must be text, not a list"),
        ("tags: [{a: b}]", "each of tags must be text"),
        ("header_line: 0", "header_line must be a whole number"),
        ("types: {n: integer}", "types: the type of 'n' is one of"),
        ("encoding: rot13", "encoding: 'rot13' is no known encoding"),
        ("name: b", "'name' is given twice"),
        ("handler: a:b", "handler sets from a second time"),
        ("version: 2", "version '2' of dataset.yaml is not known"),
        ("message: !!python/name:os.getcwd ''", "message starts with a YAML tag"),
        ("message: a: b", "not valid YAML"),
    ],
)
def test_mistakes_are_named_by_key_and_line(tmp_path, line, cause):
    fill(tmp_path, {"dataset.yaml": f"name: a\nfrom: b\n{line}\n"})
    with pytest.raises(ArrayfsError, match=f"dataset.yaml, line 3: {cause}"):
        plan()


CODE = """\
def numbered():
    row = {}
    for row["n"] in range(2):
        yield row
def pairs():
    return [("a", {"n": 1})]
def failing():
    yield {}
    raise SystemExit(0)
def odd():
    yield 3
"""


def test_functions(tmp_path):
    recipe = "name: d\nhandler: own_rows:numbered\ndesc: x\nattr: {volume_size: 4M}\n"
    fill(tmp_path, {"a/own_rows.py": CODE, "a/dataset.yaml": recipe})
    assert rows("-f", "a/dataset.yaml") == [(None, {"n": 0}), (None, {"n": 1})]
    assert rows("--from", "a/own_rows.py:pairs", dataset="d") == [("a", {"n": 1})]
    for function, cause in {
        "own_rows.py:failing": r"row 2: SystemExit at .*own_rows.py, line 9",
        "own_rows.py:odd": "row 1: a row is a dict",
        "own_rows.py:absent": "has nothing called absent",
        "no_rows.py:f": "no module no_rows",
    }.items():
        with pytest.raises(ArrayfsError, match=cause):
            rows("--from", f"a/{function}", dataset="d")


def test_what_lies_in_a_bucket_runs_no_code(tmp_path, mount, monkeypatch):
    files = {"own_rows.py": CODE, "dataset.yaml": "name: d\nfrom: own_rows:pairs", "a.jpg": "x"}
    mounted = mount(str(fill(tmp_path / "bucket", files))).path
    assert [key for key, _ in rows("--from", str(mounted), dataset="d")] == ["a.jpg"]
    with pytest.raises(ArrayfsError, match="lies in a mount"):
        plan("-f", f"{mounted}/dataset.yaml")
    with pytest.raises(ArrayfsError, match="must be a local file"):
        plan("--from", "gs://bucket/dataset.yaml")
    assert "own_rows" not in sys.modules


@pytest.mark.parametrize(
    ("lines", "mode"),
    [
        ("", "overwrite"),
        ("patch: false", "overwrite"),
        ("overwrite: false", "patch"),
        ("patch: true", "patch"),
        ("overwrite: false\nappend: true", "append"),
    ],
)
def test_it_may_ask_for_a_merge(tmp_path, lines, mode):
    fill(tmp_path, {"dataset.yaml": f"version: 1\nname: a\nfrom: b\nheader: no\n{lines}\n"})
    assert (plan().mode, plan().options.header) == (mode, False)


def test_two_ways_to_merge_exclude_each_other(tmp_path):
    fill(tmp_path, {"dataset.yaml": "name: a\nfrom: b\npatch: true\nappend: true\n"})
    with pytest.raises(ArrayfsError, match="line 4: patch and append exclude each other"):
        plan()
    with pytest.raises(ArrayfsError, match="--patch and --append exclude each other"):
        plan(modes=["patch", "append"])
