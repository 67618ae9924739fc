"""Background writes of a process that ends: they are stored, or the exit status says so."""

import sys

import pytest

import arrayfs
from tests.support.mounts import run

PROGRAM = """
import atexit, multiprocessing, sys, threading
from concurrent.futures import ProcessPoolExecutor
import arrayfs

def write(row):
    return arrayfs.open("a")[row].write({values}, wait=False)

def task(row):
    write(row)

def tasks():
    for row in range(8):
        task(row)

if __name__ == "__main__":
    log = open("log", "w")
    log.write("kept")
    {ending}
"""
CHILD = "p = multiprocessing.get_context({!r}).Process(target=tasks); p.start(); p.join(); "
ENDINGS = {
    "main": "tasks()",
    "atexit": "atexit.register(tasks)",
    "pool": "with multiprocessing.Pool(2) as pool: pool.map(task, range(8))",
    "executor": "with ProcessPoolExecutor(2) as pool: list(pool.map(task, range(8)))",
    "fork": CHILD.format("fork") + "sys.exit(p.exitcode)",
    "spawn": CHILD.format("spawn") + "sys.exit(p.exitcode)",
}


def run_program(folder, ending, values):
    arrayfs.create(folder / "a", shape=(8, 3), dtype="u1", chunks=1)
    (folder / "program.py").write_text(PROGRAM.format(ending=ending, values=values))
    return run(sys.executable, "program.py", cwd=folder, check=False)


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_write_is_stored(tmp_path, ending):
    result = run_program(tmp_path, ENDINGS[ending], [1, 2, 3])
    assert result.returncode == 0, result.stderr
    assert arrayfs.open(tmp_path / "a").read().tolist() == [[1, 2, 3]] * 8


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failed_write_fails_the_program(tmp_path, ending):
    result = run_program(tmp_path, ENDINGS[ending], [1, 2])
    assert result.returncode == 1 and "(2,)" in result.stderr
    assert (tmp_path / "log").read_text() == "kept"


def test_a_thread_may_handle_a_failure_after_the_main_one_has_ended(tmp_path):
    late = "lambda: (threading.main_thread().join(), future.exception())"
    result = run_program(
        tmp_path, f"future = write(0); threading.Thread(target={late}).start()", [1, 2]
    )
    assert (result.returncode, result.stderr) == (0, "")
