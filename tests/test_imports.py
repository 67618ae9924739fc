"""A command imports only what it needs."""

import sys

import numpy as np

from tests.support.mounts import run
from tests.support.samples import zarr_objects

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


def test_a_format_is_imported_only_when_it_is_tried(tmp_path):
    for name, data in zarr_objects(np.zeros(3, "uint8"), (2,)).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    found = modules_after(COMMANDS.format([["info", f"{tmp_path}@"]]))
    inner = [name.split(".") for name in found if name.startswith("arrayfs.core.formats.")]
    assert {parts[3] for parts in inner if len(parts) > 4} == {"zarr", "common"}
