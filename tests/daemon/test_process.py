"""Which processes raise their limit on descriptors."""

import resource
import sys

from tests.support.mounts import run

HARD = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
LOWERED = "prlimit", "--nofile=200:", sys.executable, "-c"
PRINT = "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"


def test_a_command_raises_it_but_not_for_the_users_programs():
    program = f"""
import subprocess, sys
from contextlib import suppress
from arrayfs.daemon import cli, process
sys.argv[1:] = ["--version"]
with suppress(SystemExit):
    cli.main()
sys.stdout.flush()
with process.given_descriptor_limit():
    subprocess.run([sys.executable, "-c", {PRINT!r}])
{PRINT}
"""
    assert run(*LOWERED, program).stdout.split()[-2:] == ["200", str(min(HARD, 1 << 20))]


def test_the_library_leaves_it(tmp_path):
    program = f"import arrayfs, sys; arrayfs.create(sys.argv[1], shape=[1], dtype='u1'); {PRINT}"
    assert run(*LOWERED, program, tmp_path / "a").stdout == "200\n"
