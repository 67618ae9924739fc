"""Builds the C extension. All else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "arrayfs.core.native._native",
            sorted(glob("core/native/**/*.c", recursive=True)),
            depends=sorted(glob("core/native/**/*.h", recursive=True)),
            include_dirs=["core/native"],
            define_macros=[("_GNU_SOURCE", "1")],
            libraries=["curl", "ssl", "crypto", "blosc", "zstd", "lz4", "isal", "sqlite3"],
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ]
)
