"""Imports run one way, and a command imports only what it needs."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.mounts import run

ROOT = Path(__file__).parents[1]
HEAVY = {"numpy", "numcodecs", "trio", "pyfuse3", "rich"}
NOT_FOR_READING = {
    *("dask", "apache_beam", "yaml", "PIL", "botocore", "pyarrow"),
    *("arrayfs.core.writing", "arrayfs.core.api.copying", "arrayfs.core.api.extras"),
    *("arrayfs.core.api.arrays", "arrayfs.core.api.records", "arrayfs.core.api.checkpoints"),
    *("arrayfs.core.api.datasets.sources", "arrayfs.fusefs.writing", "arrayfs.daemon.viewer"),
}
REMOTE_STORES = {
    f"arrayfs.core.stores.{name}" for name in ("gcs", "s3", "hub", "web", "http_client")
}
COMMANDS = """
import runpy
for sys.argv[1:] in {!r}:
    try:
        runpy.run_module("arrayfs", run_name="__main__")
    except SystemExit as exit:
        assert not exit.code
"""


def modules_after(code):
    code = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    return set(run(sys.executable, "-c", code).stderr.split())


@pytest.mark.parametrize(
    ("layer", "above"),
    [("core", ("arrayfs.fusefs", "arrayfs.daemon", "pyfuse3")), ("fusefs", ("arrayfs.daemon",))],
)
def test_no_layer_imports_one_above_it(layer, above):
    imported = set()
    for path in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {(prefix + alias.name, path) for alias in node.names}
    assert imported
    assert not [(name, path) for name, path in imported if name.startswith(above)]


def test_the_package_and_its_help_import_nothing_heavy():
    code = "import arrayfs; arrayfs.ArrayfsError" + COMMANDS.format([["--help"]])
    assert not modules_after(code) & (HEAVY | NOT_FOR_READING)


def test_reading_imports_nothing_for_other_work(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3, "uint8"))
    inside = f"{tmp_path}/a.npy@"
    commands = [["ls", inside], ["info", inside], ["cat", f"{inside}/data.raw"]]
    found = modules_after(COMMANDS.format(commands) + "import arrayfs.daemon.serve")
    assert "arrayfs.fusefs.operations" in found
    assert not found & (NOT_FOR_READING | REMOTE_STORES)
