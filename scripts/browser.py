"""`arrayfs view` and a headless Chromium, for the tests and for the README's screenshot."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from playwright.sync_api import Browser, sync_playwright

# scripts/setup looks for the same names. With none of them, it installs Playwright's own build.
NAMES = ("chromium-headless-shell", "chromium", "google-chrome")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        os.environ["PLAYWRIGHT_BROWSERS_PATH"] = f"{sys.prefix}/browsers"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program,
            args=["--disable-gpu", *OFFLINE],
            chromium_sandbox=os.geteuid() != 0,
        )


@contextmanager
def viewing(
    *arguments: object, log: IO[str] | None = None
) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """The address that `arrayfs view` prints, and its process."""
    command = [sys.executable, "-m", "arrayfs", "view", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().strip()
            assert address, "arrayfs view did not start"
            yield address, process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()
