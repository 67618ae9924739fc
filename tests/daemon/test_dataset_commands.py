"""`arrayfs dataset ...`. Each command runs in a fork, which spares starting Python."""

import json
import os
import pty
import shlex
import sys
import tempfile
import traceback
from contextlib import suppress

import pytest

from arrayfs import DatasetReader
from arrayfs.daemon import cli
from arrayfs.daemon.datasets import commands  # noqa: F401 - so that no fork imports it
from tests.core.datasets.support import commit, contents, picture, stored_bytes
from tests.support.docs import examples

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def command(line, status=0, terminal=None):
    """Its output if it is to succeed, and else its complaint."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not (child := os.fork()):
            code = 3
            try:
                sys.stdout, sys.stderr = out, os.fdopen(terminal, "w") if terminal else err
                sys.argv = ["arrayfs", "dataset", *shlex.split(line)]
                cli.main()
            except SystemExit as end:
                code = end.code if isinstance(end.code, int) else print(end.code, file=err) or 1
            except BaseException:
                traceback.print_exc()
            finally:
                out.flush(), err.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0), err.seek(0)
        assert code == status, err.read()
        return (err if status else out).read()


def answer(line):
    return json.loads(command(f"{line} --json"))


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["cat/1.JPG", "cat/2.jpg", "dog/3.jpg"]):
        (file := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(picture(number).data)
    (tmp_path / "breeds.csv").write_text("file_name,breed\ncat/1.JPG,007\n")


def test_the_life_of_a_dataset(tmp_path):
    first = answer("build pets --from photos --tag first -m 'First go'")
    assert (first["version"], first["tags"], first["rows"]) == ("v0", ["latest", "first"], 3)
    assert answer("build pets --from breeds.csv --key file_name --patch")["changed_rows"] == 1
    row = answer("head pets -n 1")[0]["row"]
    assert (row["breed"], row["label"], row["file"]["size"]) == ("007", "cat", 2000)
    os.rename("photos/dog/3.jpg", "photos/dog/4.jpg")
    assert answer("build pets --from photos")["new_bytes"] == 0
    found = answer("diff pets@v1 pets")
    assert (found["added"], found["removed"]) == (["dog/4.jpg"], ["dog/3.jpg"])
    assert found["changed"] == [{"key": "cat/1.JPG", "columns": ["breed"]}]
    assert command("diff pets@v1 pets").endswith("1 added, 1 removed, 1 changed\n")
    assert answer("tag pets@v1 paper") == {"first": "v0", "paper": "v1", "latest": "v2"}
    assert answer("tag pets paper --force")["paper"] == "v2"
    assert "paper" not in answer("tag pets --remove paper")
    assert answer("info pets@first")["columns"]["file"] == "jpg"
    assert answer("summary pets@first")["stored_bytes"] == 6000
    assert answer("remove pets@latest")["removed"] == ["v2"]
    assert [each["version"] for each in answer("history pets")] == ["v1", "v0"]
    assert [(each["name"], each["versions"], each["removed"]) for each in answer("list")] == [
        ("pets", 2, 1)
    ]
    assert answer("gc pets")["recoverable"] == ["v2"]
    assert answer("recover pets")["recovered"] == ["v2"]
    command("remove pets --force")
    assert answer("gc pets")["freed_bytes"] > 6000
    assert stored_bytes(tmp_path / "pets") < 200


def test_a_copy_between_two_kinds_of_store(gcs, s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    on_gcs, on_s3 = shlex.join(gcs.flags), shlex.join(s3.flags)
    built = answer(f"build {gcs.source}/pets --from photos --tag first {on_gcs}")
    answer(f"build {gcs.source}/pets --from breeds.csv {on_gcs}")
    line = f"copy {gcs.source}/pets@v0 {s3.source}/a/pets {on_s3}"
    line += f" --source-options anonymous,endpoint={gcs.url}"
    assert (answer(line)["sent_volumes"], answer(line)["sent_volumes"]) == (2, 0)
    assert answer(f"gc {s3.source}/a/pets {on_s3}")["deleted_objects"] == 0
    assert answer(f"copy {s3.source}/a/pets@first here {on_s3}")["id"] == built["id"]
    assert DatasetReader("here")[:]["file"] == [picture(number).data for number in range(3)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("build pets --from bad.jsonl", "bad.jsonl, line 2"),
        ("build pets --from twice.csv --key k", "twice.csv, line 4"),
        ("build pets --from photos --tag first", "first is on v0"),
        ("build pets --from photos --tag ../x", "1 to 80 letters"),
        ("build pets@v0 --from photos", "not a version"),
        ("build photos --from breeds.csv", "holds other things"),
        ("build breeds.csv --from photos", "it is a file"),
        ("info pets@v9", "the latest is v0"),
        ("gc photos", "no versioned dataset"),
        ("remove pets@ --force", "the version is missing"),
        ("recover pets@v0", "not removed"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(tmp_path, line, words):
    (tmp_path / "bad.jsonl").write_text('{"a": 1}\n{"a": x}\n{"a": 2}\n')
    (tmp_path / "twice.csv").write_text("k,v\na,1\nb,2\na,3\n")
    commit("pets", {0: {"a": 0}}, tags=["first"])
    size = stored_bytes(tmp_path)
    assert words in command(line, status=1)
    assert (stored_bytes(tmp_path), contents("pets")) == (size, {0: {"a": 0}})


def test_a_dataset_cannot_drive_the_terminal():
    text = "a\x1b[2J\nb"
    commit("pets", {text: {text: text}}, text)
    commit("pets", {text: {}})
    for line in "head pets@v0", "info pets@v0", "history pets", "diff pets@v0 pets":
        shown = command(line)
        assert "\x1b" not in shown
        assert "[2J\\nb" in shown


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    command("build pets --from photos", terminal=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", 0) as file, suppress(OSError):
        while part := file.read(4096):
            shown += part
    assert b"Writing the table" in shown


def test_the_examples_of_the_manual():
    session, *_ = examples("datasets.md", "console")
    for line in session.splitlines():
        if line.startswith("$ arrayfs dataset "):
            command(line.removeprefix("$ arrayfs dataset ").partition("  #")[0])
    for code in examples("datasets.md", "python"):
        exec(code, {})
    assert answer("history pets")[0]["message"] == "Add a box"
