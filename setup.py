"""Builds the C extension. All else about the package is in pyproject.toml."""

import copy
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError


class Packages(NamedTuple):
    apt: str
    dnf: str
    conda: str


COMPILER = Packages("gcc libc6-dev", "gcc", "c-compiler")
HEADERS = {
    "Python.h": Packages("python3-dev", f"python3.{sys.version_info.minor}-devel", "python"),
    "curl/curl.h": Packages("libcurl4-openssl-dev", "libcurl-devel", "libcurl"),
    "openssl/ssl.h": Packages("libssl-dev", "openssl-devel", "openssl"),
    "blosc.h": Packages("libblosc-dev", "blosc-devel", "blosc"),
    "zstd.h": Packages("libzstd-dev", "libzstd-devel", "zstd"),
    "lz4.h": Packages("liblz4-dev", "lz4-devel", "lz4-c"),
    "isa-l/igzip_lib.h": Packages("libisal-dev", "isa-l-devel", "isa-l"),
    "sqlite3.h": Packages("libsqlite3-dev", "sqlite-devel", "libsqlite"),
}
PKG_CONFIG_NAMES = ["libcurl", "openssl", "blosc", "libzstd", "liblz4", "libisal", "sqlite3"]
LIBRARIES = ["curl", "ssl", "crypto", "blosc", "zstd", "lz4", "isal", "sqlite3", "m", "pthread"]


def folders(option: str, conda_folder: str) -> list[str]:
    """Where to look before the compiler's own folders: in conda, then where pkg-config says."""
    prefix = Path(sys.base_prefix)
    found = [str(prefix / conda_folder)] if (prefix / "conda-meta").is_dir() else []
    if program := shutil.which(os.environ.get("PKG_CONFIG", "pkg-config")):
        for name in PKG_CONFIG_NAMES:  # One that it does not know would fail a call for all.
            flags = subprocess.run([program, option, name], capture_output=True, text=True).stdout
            found += [flag[2:] for flag in shlex.split(flags)]
    return list(dict.fromkeys(found))


def missing(what: str, packages: list[Packages]) -> PlatformError:
    apt, dnf, conda = map(" ".join, zip(*packages, strict=True))
    return PlatformError(
        f"arrayfs cannot be built without {what}. Run one of these, then install again.\n"
        f"  Debian, Ubuntu:   sudo apt-get install {apt}\n"
        f"  RHEL with EPEL:   sudo dnf install {dnf}\n"
        f"  conda:            conda install -c conda-forge {conda}"
    )


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        linked = copy.copy(extension)
        includes = [*extension.include_dirs, *folders("--cflags-only-I", "include")]
        linked.library_dirs = linked.runtime_library_dirs = folders("--libs-only-L", "lib")

        def compile_file(source: str) -> str:
            (output,) = self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                macros=extension.define_macros,
                include_dirs=includes,
                extra_postargs=extension.extra_compile_args,
            )
            return output

        def has(header: str) -> bool:
            probe = Path(self.build_temp, "probes", header).with_suffix(".c")
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.write_text(f"#include <{header}>\n")
            try:
                return bool(compile_file(str(probe)))
            except CompileError:
                return False

        if not has("stdio.h"):
            raise missing("a working C compiler", [COMPILER])
        if absent := [header for header in HEADERS if not has(header)]:
            raise missing(", ".join(absent), [HEADERS[header] for header in absent])
        # setuptools would compile the files one by one, so it is left only the linking.
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            linked.extra_objects = linked.depends = list(pool.map(compile_file, extension.sources))
        linked.sources = []
        super().build_extension(linked)


setup(
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    ext_modules=[
        Extension(
            "arrayfs.core.native._native",
            sorted(glob("core/native/**/*.c", recursive=True)),
            depends=sorted(glob("core/native/**/*.h", recursive=True)),
            include_dirs=["core/native"],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=LIBRARIES,
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
)
